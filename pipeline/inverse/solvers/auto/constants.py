"""Every number that `auto` chooses by or runs with. `python -m benchmarks.ablation` measures what each choice gains.

A sigma is the denoiser's noise level, on [-1, 1]. A noise is the measurement's standard deviation, over
`Problem.scale`. A pair of sigmas is the first and the last of a stage. The limits of the inner solves, which DiffPIR
shares, are in `conditioning.py` and `nonlinear.py`. After a change here, raise `PLAN_VERSION`.
"""

# Which stages a row gets.

SHARPENING_PARAMETERS = 10_000_000
"""A network this large sharpens by default. A smaller one leaves the added noise in the image."""
FAINT_NOISE = 0.02
"""Up to this noise, sharpening invents no detail, which would be a large part of the error."""
NEARLY_EXACT_NOISE = 0.01
"""Up to this noise, ADMM fills in missing pixels, observed ones may be kept, and grain gets no stage of its own."""
FEW_MISSING = 0.25
"""Up to this fraction of missing pixels, holes take half the steps, and the rest is denoised as a whole image."""

# The first estimate.

MAX_START_POWER = 50.0
"""The cap on the prior's power in the first solve. Without it, the noise floor rises and y is underweighted."""
DARK_START = 0.2
"""The intensity where a descent starts. Highlights are clipped more often than shadows, and then have no gradient."""
RAAR_STARTS = 8
"""Phase retrieval keeps the best fit of this many random starts."""
RAAR_REFLECTIONS = 150
"""The reflections from each start."""
RAAR_PROJECTIONS = 20
"""The plain alternating projections that end each start."""
RAAR_RELAXATION = 0.95
"""Luke's β: 1 is a pure reflection, and 0 a projection onto the measured modulus."""

# Spectral conditioning, and draws from the posterior.

SIGMAS = 1.0, 0.025
DRAW_SIGMAS = 2.0, 0.02
NONLINEAR_DRAW_SIGMAS = 1.0, 0.02
"""For priors that are trained mostly on faint, real noise. FISTA does not wholly undo what they make of a higher start.

On saturated BSDS crops, this start gains 1.3 dB over a start at 2, and the spread is the same.
"""
DRAW_STEPS_FACTOR = 3
"""A draw takes this many times `solver.steps`."""
MAX_JACOBIAN_STEP = 2.0
"""The bound on the line search along the denoiser's Jacobian."""

# Plug-and-play ADMM.

ADMM_SIGMAS = 0.25, 0.05
ADMM_HOLES_STEPS_FACTOR = 2
"""Inpainting multiplies the number of ADMM iterations by this factor. Super-resolution does not."""
ADMM_ADDED_NOISE = 0.6
"""The fraction of each sigma that is added as noise."""
ADMM_AVERAGED = 0.4
"""The last fraction of the steps, whose results are averaged."""
ADMM_TOLERANCE = 0.03
"""The tolerance of each inner solve. At these low sigmas it moves a pixel by a fraction of an 8-bit level."""

# Half-quadratic splitting. These were chosen on the tuning slices of `benchmarks.medical`.

SPLITTING_SIGMAS = 0.3, 0.012
SPLITTING_MEAN, SPLITTING_DRAW = (3, 0.7, 0.5, 6), (2, 0.6, 0.8, 4)
"""The steps as a multiple of `solver.steps`, the momentum, the fraction of each sigma that is added as noise, and the
steps of conjugate gradients at each sigma."""

# Sharpening: first the posterior mean, and then detail.

MEAN_SIGMAS, DETAIL_SIGMAS = (0.8, 0.24), (0.3, 0.025)
DETAIL_STEPS = 6
"""The steps for detail, of the default 10. More steps all go to the mean, and fewer are divided in this ratio."""
DETAIL_EXCESS_NOISE = 1.15
"""The image gets this many times the noise that the denoiser is given. It makes edges and texture of the excess."""
DETAIL_HELD_SIGMA = 0.5
"""Components that y determines better than a copy of the image with this sigma stay at the posterior mean."""
DETAIL_COARSE_SIGMA = 1.0
"""Frequencies whose prior power exceeds this sigma² stay at the posterior mean. In a wide hole they would wander."""
FAINT_MEAN_SIGMAS, FAINT_SIGMAS = (0.8, 0.1), (0.12, 0.012)
"""These replace the two pairs above where the noise is faint."""
FAINT_LAST_NOISE = 0.5
"""The fraction of its noise that the last of those steps adds. No step follows to take it back."""

# Denoising.

GRAIN_FLOOR = 0.42
"""Noise is added to grain up to this fraction of its spectral peak. Whitening would otherwise blow up fine detail."""
WHITENED_GRAIN = 0.6
"""The standard deviation after whitening, as a fraction of the grain's spectral peak."""
GRAIN_LEFT = 0.25
"""The fraction of the grain that counts as still there when a denoised picture is deblurred or enlarged."""

# With a prior that can be told the noise's profile.

GUESSES = 2
"""Holes in a nearly exact picture get this many passes in which the network is told of them, and then ADMM's steps."""
FEW_HOLES_STEPS, MANY_HOLES_STEPS = 0.3, 0.6
"""Those steps, as fractions of `solver.steps`."""
FILLING_SIGMAS = 0.17, 0.1
HOLE_CELL, HOLE_MARGIN = 64, 31
"""Sparse holes are filled in cells of this side, each seen with this margin. The network takes that without padding."""
DECONVOLUTION_STEPS = 0.3
"""The network's passes in a deconvolution, as a fraction of `solver.steps`."""
MOST_DEBLURRING_STEPS, MOST_ENLARGING_STEPS = 6, 2
"""Further passes gain nothing, or sharpen too much."""
DEBLURRING_SIGMAS, ENLARGING_SIGMAS = (1.0, 0.2), (0.3, 0.15)
DEBLURRING_FIRST_NOISE, ENLARGING_FIRST_NOISE = (0.2, 1.3), (0.3, 1.0)
"""The multiples of the noise's power that the first filter assumes, and that all passes but the last are told of."""
DEBLURRING_LOST, ENLARGING_LOST = (0.35, 0.2), (0.0, 1.0)
"""The fractions of the lost detail that the second step gives the network as noise, and as lost."""
FINAL_FIT_SIGMA, FINAL_FIT_NOISE = 0.025, 0.005
"""Enlarging ends by fitting y, as does deblurring up to this noise. With more, a photograph's edges would ring."""
MOST_DEBLURRED_HOLES = 0.1
"""A deconvolution takes up to this fraction of missing pixels. It fills them smoothly, which suits dust."""
EDGE_TOLERANCE = 0.02
"""The tolerance of the solve that finds y beyond its edges."""

# Large images.

LARGE_SIDE = 1024
"""Past this side, an image with few holes is not sharpened as a whole, which would cost too much."""
