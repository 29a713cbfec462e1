"""Thompson sampling among advertisements whose appeal drifts, and which new ones join.

Each round shows 100 visitors the advertisement that one draw from the posterior likes best. The
posterior then forgets a little, and takes in their clicks.
"""

import numpy as np
from scipy.special import expit

import fastapprox as fa

rng = np.random.default_rng(0)
appeal, live, formula = rng.normal(0, 0.7, 14), 8, "click ~ mobile + (1 | ad)"

# To begin, a round of random choices, from which the spread between advertisements is learned.
shown = {"ad": rng.integers(live, size=800), "mobile": rng.integers(2, size=800)}
shown["click"] = rng.random(800) < expit(appeal[shown["ad"]] + 0.4 * shown["mobile"] - 2)
post = fa.fit(fa.Logistic.from_formula(formula, shown))

rates = []
for step in range(1, 301):
    appeal = 0.995 * appeal + rng.normal(0, 0.07, 14)
    live += step % 50 == 0  # an advertisement that the posterior has never seen
    ad = post.predict_draws({"ad": np.arange(live), "mobile": 0}, 100, seed=rng).argmax(axis=1)
    mobile = rng.integers(2, size=100)
    chances = expit(appeal[:live, None] + 0.4 * mobile - 2)
    own = chances[ad, np.arange(100)]
    shown = {"ad": ad, "mobile": mobile, "click": rng.random(100) < own}
    post = fa.fit(fa.Logistic.from_formula(formula, shown, prior=post.forget(0.95)))
    rates.append([chances.mean(), own.mean(), chances.max(axis=0).mean()])

blind, thompson, best = np.mean(rates, axis=0)
print(
    f"Click rate: {blind:.1%} at random, {thompson:.1%} by Thompson sampling, {best:.1%} at best."
)
print(post.summary(terms="ad", sign=True))
