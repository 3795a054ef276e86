"""The reference trainer. Copy this folder to start a project, and read `loop.py` first."""
