"""The passes that CUDA and Vulkan share. They turn each task into the program that one thread of a grid runs."""
