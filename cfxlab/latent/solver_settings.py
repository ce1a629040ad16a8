"""The settings of the latent solvers and of the inversion, with their defaults and validation.

Each solver inherits its fields from the class of its name here. This module does not import torch, so a config can be
validated against these classes before torch is imported.
"""

from dataclasses import dataclass, field

from cfxlab.errors import require_number

MIN_PCG_SEGMENTS = 2  # so that Phase 1 has a free waypoint
MAX_SEGMENTS = 256
MIN_STEP_SIZE = 1e-9
MIN_CONFIDENCE = 0.5
MAX_CONFIDENCE = 1 - 1e-12  # so that the log-odds are finite


@dataclass
class PCGSettings:
    """Settings of Perceptual Counterfactual Geodesics. The schedule of λ belongs to the loss.

    Attributes:
        segments: The number of segments in a path, which has one more waypoint.
        steps: The maximum number of L-BFGS steps at each resolution of Phase 1.
        tolerance: A path has converged once three steps together lower its objective by less than about this fraction.
        chunk: The maximum number of images per forward pass. Lower it to save memory.
        half: Whether energies are computed in bfloat16 where the hardware supports it. Flips are verified in float32.
    """

    segments: int = 8
    steps: int = 40
    tolerance: float = 0.01
    chunk: int = 64
    half: bool = False

    def __post_init__(self) -> None:
        require_number("solver.segments", self.segments, MIN_PCG_SEGMENTS, MAX_SEGMENTS, integer=True)
        require_number("solver.steps", self.steps, integer=True)
        require_number("solver.tolerance", self.tolerance)
        require_number("solver.chunk", self.chunk, 1, integer=True)


@dataclass
class VSGDSettings:
    """Settings of plain gradient descent in the latent space, which the other three baselines inherit.

    Attributes:
        rate: The step size, as the root mean square of a step's coordinates.
        steps: The maximum number of steps for one query.
        confidence: The descent stops when the target's probability exceeds this.
        marks: Lower confidence thresholds at which a checkpoint of the latent is recorded, for the Pareto front.
        segments: The number of segments to which the path is resampled for storage.
        chunk: The maximum number of images per forward pass. Lower it to save memory.
    """

    rate: float = 0.02
    steps: int = 400
    confidence: float = 0.999
    marks: list[float] = field(default_factory=lambda: [0.5, 0.9, 0.99, 0.999, 0.9999])
    segments: int = 8
    chunk: int = 64

    def __post_init__(self) -> None:
        require_number("solver.rate", self.rate, MIN_STEP_SIZE)
        require_number("solver.steps", self.steps, 1, integer=True)
        require_number("solver.chunk", self.chunk, 1, integer=True)
        require_number("solver.segments", self.segments, 1, MAX_SEGMENTS, integer=True)
        require_number("solver.confidence", self.confidence, MIN_CONFIDENCE, MAX_CONFIDENCE)
        for threshold in self.marks:
            require_number("Each of solver.marks", threshold, MIN_CONFIDENCE, MAX_CONFIDENCE)


@dataclass
class REVISESettings(VSGDSettings):
    """Settings of REVISE, which also keeps the image near the query.

    Attributes:
        distance: The weight, at the first step, of the image's mean absolute distance from the query.
        decay: The factor by which that weight is multiplied at each step.
    """

    distance: float = 300.0
    decay: float = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("solver.distance", self.distance)
        require_number("solver.decay", self.decay)


@dataclass
class RSGDSettings(VSGDSettings):
    """Settings of Riemannian descent, whose direction r solves (JᵀJ + εI) r = ∇loss for the generator's Jacobian J.

    Attributes:
        damping: ε, as a multiple of the curvature of JᵀJ along the gradient.
        iterations: The number of conjugate-gradient iterations for each direction.
    """

    damping: float = 0.1
    iterations: int = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("solver.damping", self.damping)
        require_number("solver.iterations", self.iterations, 1, integer=True)


@dataclass
class RSGDCSettings(RSGDSettings):
    """Settings of Riemannian descent where J is the Jacobian of the classifier's last hidden layer.

    Attributes:
        damping: As in `RSGDSettings`, with a larger default.
    """

    damping: float = 1.0


@dataclass
class InversionSettings:
    """Settings of the optimization that finds the latent of an image.

    Attributes:
        steps: The maximum number of L-BFGS steps from the encoder's estimate.
        agreement: The weight of the KL divergence from the classifier's class probabilities for the image.
        prior: The weight of the L2 penalty on the latent.
    """

    steps: int = 15
    agreement: float = 0.02
    prior: float = 0.01

    def __post_init__(self) -> None:
        require_number("inversion.steps", self.steps, integer=True)
        require_number("inversion.agreement", self.agreement)
        require_number("inversion.prior", self.prior)
