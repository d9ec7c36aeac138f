"""Composite functions: they stay whole until a kernel has been differentiated, and have a rule for their derivative.

Their bodies iterate, pivot or take floats apart, so differentiating a body would be slow or wrong. A rule is a closed
form, such as d(A^-1) = -A^-1 dA A^-1. It is straight-line code that is linear in the tangents, which lets reverse mode
transpose it. Its coefficients are themselves differentiable, which gives second derivatives.

In the rules, `dA` is the tangent of `A`, and `A'` is its transpose.
"""
