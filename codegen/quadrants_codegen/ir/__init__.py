"""The intermediate representation (IR): its data, and the tools that build, print, check and run it.

The data is in `types`, `ops`, `attributes` and `nodes`. Code is made by `builder` and transformed by `rewriter`.
`printer` and `parser` convert it to and from text, `verifier` checks it, and `interpreter` runs it. The page "The IR"
in the docs has an example.
"""
