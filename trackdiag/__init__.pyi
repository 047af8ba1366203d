# The public names. lazy_loader reads this file at run time, and type checkers read it too.
from .analysis.run_diff import diff as diff
from .attribution.ablation import ablation as ablation
from .attribution.actions import action_importance as action_importance
from .attribution.actions import sensitivity as sensitivity
from .attribution.actions import shuffled as shuffled
from .attribution.saliency import saliency as saliency
from .conversion.convert import convert_norms as convert_norms
from .core.metrics import Metric as Metric
from .core.notices import InputError as InputError
from .core.notices import TrackdiagWarning as TrackdiagWarning
from .core.records import FeatureScores as FeatureScores
from .core.records import Finding as Finding
from .core.records import Histogram as Histogram
from .core.records import Report as Report
from .core.records import TensorStats as TensorStats
from .diagnosis.engine import diagnose as diagnose
from .diagnosis.selection import Rule as Rule
from .measurements.base import Estimated as Estimated
from .measurements.base import Measurement as Measurement
from .measurements.base import Withheld as Withheld
from .measurements.experts import Experts as Experts
from .measurements.policy import policy_stats as policy_stats
from .measurements.probes import Probe as Probe
from .measurements.probes import probe as probe
from .monitoring.monitor import Monitor as Monitor
from .monitoring.options import WatchOptions as WatchOptions
from .monitoring.watching import watch as watch
from .sinks import Sink as Sink
from .sinks.tensorboard import TensorBoardSink as TensorBoardSink
from .store.checkpoints import load_checkpoint as load_checkpoint
from .store.history import History as History
from .store.history import load as load
from .training.launcher.experiment import experiment as experiment

__version__: str
