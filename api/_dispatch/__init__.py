"""From a call's arguments to a kernel: binding, specialisation, compiling and launching."""
