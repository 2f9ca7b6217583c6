"""What a site tells the others of its part."""

from plait.federation.harmonise.part import HarmonisedPart
from plait.federation.schema.names import summarize
from plait.policy import GUARDED
from plait.readers import as_source
from plait.spec.harmonising import Harmonising


def guarded_names(path, options):
    source = as_source(path, options, "bern")
    return summarize(source, HarmonisedPart(source, Harmonising()), GUARDED)["names"]
