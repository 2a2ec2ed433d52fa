from setuptools import find_packages, setup

# topologies/ sits at the top of the repository, where people find it, and ships inside the package.
setup(
    packages=[*find_packages(include=["decentsgd", "decentsgd.*"]), "decentsgd.topologies"],
    package_dir={"decentsgd": "decentsgd", "decentsgd.topologies": "topologies"},
)
