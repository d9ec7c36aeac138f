"""Another path to the annotation of templates."""

from quadrants._api.annotations import Template, template

__all__ = ["Template", "template"]
