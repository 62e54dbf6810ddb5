from . import io as io
from . import pl as pl
from . import simulate as simulate
from . import tl as tl
from ._core.messages import ExprmixWarning as ExprmixWarning
from ._core.messages import InputError as InputError
from ._core.progress import show_progress as show_progress
from .cluster.annealing import AnnealResult as AnnealResult
from .cluster.partition import anneal as anneal
from .cluster.partition import kmeans as kmeans
from .cluster.scaling import minmax_rows as minmax_rows
from .cluster.scaling import zscore_rows as zscore_rows
from .cluster.steps import dist as dist
from .cluster.steps import dist_to_centroid as dist_to_centroid
from .cluster.steps import energy as energy
from .cluster.steps import propose_move as propose_move
from .compat import find_nb_genes as find_nb_genes
from .compat import initialize_from_assignments as initialize_from_assignments
from .compat import kmeans_pp as kmeans_pp
from .compat import nb_estimate_state as nb_estimate_state
from .compat import nb_fit as nb_fit
from .estimator import NBMixture as NBMixture
from .io import read as read
from .pl._patterns import plot_cluster_patterns as plot_cluster_patterns

__version__: str
