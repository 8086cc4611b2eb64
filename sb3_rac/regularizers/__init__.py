"""The functions φ that take the place of −log, and the policies that they induce."""

from sb3_rac.regularizers.base import Regularizer
from sb3_rac.regularizers.combinations import Min, Sum
from sb3_rac.regularizers.families import Cos, Exp, Shannon, Tsallis
from sb3_rac.regularizers.spec import make_regularizer

__all__ = ["Cos", "Exp", "Min", "Regularizer", "Shannon", "Sum", "Tsallis", "make_regularizer"]
