from setuptools import Extension, find_packages, setup

# Without a compiler the installation goes on, and the mean runs in plain torch.
KERNELS = Extension(
    "decentsgd.algorithms.mean.kernels._compiled",
    ["decentsgd/algorithms/mean/kernels/cpu.c"],
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"],
    optional=True,
    py_limited_api=True,
)

# topologies/ sits at the top of the repository, where people find it, and ships inside the package.
setup(
    packages=[*find_packages(include=["decentsgd", "decentsgd.*"]), "decentsgd.topologies"],
    package_dir={"decentsgd": "decentsgd", "decentsgd.topologies": "topologies"},
    ext_modules=[KERNELS],
)
