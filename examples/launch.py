"""Run an example's agents as MPI ranks under mpirun, and otherwise as threads in this process."""

import argparse
import os

import psfit


def options(description, agents, picture):
    """A parser with the options that the examples share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--agents", type=int, default=agents, help="without mpirun")
    parser.add_argument("--plot", default=picture, help="where to write the picture")
    return parser


def launch(agent, n_agents):
    """Every agent's result, in rank order, on the first process; None on the others."""
    signs = {"PMI_SIZE", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}
    if not signs & set(os.environ):
        return psfit.run_agents(n_agents, agent)
    from mpi4py.MPI import COMM_WORLD

    return COMM_WORLD.gather(agent(COMM_WORLD))
