"""What R's formulas call things: the names that mean the same here, and our spelling of others."""

import re

import numpy as np

SAME_AS_IN_R = {
    "ifelse": np.where,
    "pmax": np.maximum,
    "pmin": np.minimum,
    "TRUE": True,
    "FALSE": False,
}
_OUR_SPELLING = {
    "cbind": 'For cbind(k, n - k) ~ x, write k ~ x and pass trials="n".',
    "ns": "For ns(x, df=4), write cr(x, df=5): its df counts the constant.",
    "relevel": 'For relevel(f, ref="b"), write C(f, Treatment("b")).',
    "as.factor": "For as.factor(k), write C(k).",
    "ordered": "For ordered(k), write C(k, contr.poly).",
    "interaction": "For interaction(a, b), write a:b.",
    "as.numeric": "For as.numeric(x), write x, or convert the column beforehand.",
    "is.na": "For is.na(x), write x.isna().",
    "cut": "For cut(x, c(0, 5, 9)), write pd.cut(x, [0, 5, 9]).",
    "c": "For c(1, 2), write [1, 2].",
}
_CALL = re.compile(r"([\w.]+)\s*\(")


def our_spelling(code: str) -> str:
    """A sentence, after a space, for the first of R's functions that ``code`` calls; or nothing."""
    known = [name for name in _CALL.findall(code) if name in _OUR_SPELLING]
    return f" {_OUR_SPELLING[known[0]]}" if known else ""
