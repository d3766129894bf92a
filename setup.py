"""Maps the two source folders to their packages, which setup.cfg can't express. The metadata is in setup.cfg."""

from setuptools import find_packages, setup

setup(
    packages=find_packages("runtime") + find_packages("plugins"),
    package_dir={"stepwell_runtime": "runtime/stepwell_runtime", "stepwell": "plugins/stepwell"},
)
