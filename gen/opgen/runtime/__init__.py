"""Compiling and launching: on a GPU through NVRTC, or on the host through a C++ compiler."""
