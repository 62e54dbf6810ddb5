from ._patterns import patterns as patterns
from ._patterns import plot_cluster_patterns as plot_cluster_patterns
from ._patterns_heatmap import pattern_heatmap as pattern_heatmap
from ._patterns_search import annealing_trace as annealing_trace
from ._patterns_search import pattern_k_curve as pattern_k_curve
