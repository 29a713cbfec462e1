"""Install the top-level ``kernels`` folder as ``fastapprox.kernels``."""

from setuptools import find_packages, setup

# The name ``kernels`` on PyPI is another project's. In a checkout, a symlink does this mapping.
KERNELS = ["fastapprox.kernels", *(f"fastapprox.kernels.{p}" for p in find_packages("kernels"))]

setup(
    packages=find_packages(include=["fastapprox*"], exclude=["fastapprox.kernels*"]) + KERNELS,
    package_dir={"fastapprox.kernels": "kernels"},
    package_data={"fastapprox": ["py.typed"]},
    include_package_data=False,
)
