"""GPUs, through CuPy. Nothing here is imported until a fit considers one."""
