"""Programs to run and to copy. Each uses only the public names of ``multigpu_tf``."""
