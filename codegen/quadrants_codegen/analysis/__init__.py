"""The analyses that several passes share. An analysis answers questions about the IR, and never changes it."""
