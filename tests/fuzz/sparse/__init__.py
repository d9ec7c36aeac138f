"""Random sparse trees and kernels on them, compared with a dense model in NumPy."""
