"""Tests and races einsmith on a GPU machine that is offline, and that is at hand for minutes.

`make gpu-bundle` packs what the machine lacks, and `run.sh` starts `__main__.py` there. That process
uses only the standard library and never touches the GPU, so it outlives whatever its workers meet.
"""
