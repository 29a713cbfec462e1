"""An adjusted risk difference, with clinics as groups, on a simulated observational study.

Older patients get the drug more often and relapse more often, so the crude difference hides its
benefit. Writes risk_difference.png in the current folder.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import fastapprox as fa
from fastapprox import plot

rng = np.random.default_rng(0)
age, clinic = rng.uniform(30, 85, 4000).round(), rng.integers(40, size=4000)
treated = rng.random(4000) < expit((age - 58) / 10)
untreated_odds = (age - 70) / 18 + rng.normal(0, 0.5, 40)[clinic]
truth = np.mean(expit(untreated_odds - 0.6) - expit(untreated_odds))
patients = pd.DataFrame(
    {
        "relapse": rng.random(4000) < expit(untreated_odds - 0.6 * treated),
        "arm": np.where(treated, "drug", "control"),
        "age": age,
        "clinic": clinic,
    }
)

post = fa.fit(fa.Logistic.from_formula("relapse ~ arm + bs(age, df=4) + (1 | clinic)", patients))
difference = post.effect(patients, "arm")
crude = patients.groupby("arm")["relapse"].mean().diff().iloc[-1]
print(difference)
print(f"\nThe crude difference is {crude:+.3f}, and the true one {truth:+.3f}.")
print("Does age matter?", post.joint_test("age"))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
plot.effect(post, patients, "age", ax=left)
plot.calibration(post, patients, patients["relapse"], ax=right)
figure.savefig("risk_difference.png", dpi=120)
print("Wrote risk_difference.png")
