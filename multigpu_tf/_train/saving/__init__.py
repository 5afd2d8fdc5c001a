"""The files of a checkpoint folder."""
