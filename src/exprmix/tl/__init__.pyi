from ._enrichment import enrichment as enrichment
from ._patterns.run import patterns as patterns
from ._states.markers import markers as markers
from ._states.project import project as project
from ._states.run import states as states
from ._states.saving import save_model as save_model
from ._states.summaries import composition as composition
from ._states.summaries import denoised as denoised
