"""Devices, which own memory and run compiled code. Each backend is imported only when it is asked for.

`base` defines what the runtime needs from a device. `programs` compiles and caches tasks for the CPU and the GPUs, and
`gpu` has what CUDA and Vulkan share. `launcher` is the native executor of launch plans.
"""
