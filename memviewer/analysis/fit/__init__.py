"""What would fit: traced steps are rewritten as a change would make them, and their peak is found again."""

from memviewer.analysis.fit.advice import Advice, ranked_advice, title_of
from memviewer.analysis.fit.prediction import Changes, Prediction, Predictor
from memviewer.analysis.fit.step import NotPredictable

__all__ = ["Advice", "Changes", "NotPredictable", "Prediction", "Predictor", "ranked_advice", "title_of"]
