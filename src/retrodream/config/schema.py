"""The settings schema. The defaults are preset `fast`'s, and the docstrings generate `docs/settings.md`."""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

LayerSize = Annotated[int, Field(ge=1, le=8192)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
STAGES = ("collect", "vision", "memory", "controller")


class BaseConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class EnvConfig(BaseConfig):
    """The environment and its observations."""

    actions: Literal["combos", "buttons", "continuous", "pad"] = "combos"
    """Action space: discrete button combinations, four binary buttons, continuous controls, or every pad button."""
    repeat: PositiveInt | None = None
    """Action repeat (frame skip), in environment steps. Unset: the task's protocol."""
    max_steps: PositiveInt | None = None
    """Time limit: agent steps after which an episode is truncated. Unset: the task's protocol."""
    levels: list[str] = []
    """Training levels. Empty: the whole training split."""
    view: Annotated[list[UnitInterval], Field(min_length=4, max_length=4)] = [0, 1, 0, 1]
    """Crop box of the observation: its top, bottom, left and right edges, as fractions of the frame."""
    observation_key: str | None = None
    """Image key in a `Dict` or `Tuple` observation, such as `cameras.front`, or `render`. Unset: detected."""
    skip_drawing: bool = True
    """Render skipping: omit the audio and the frames that are never observed (Airstriker, Sonic, CarRacing)."""

    @field_validator("view")
    @classmethod
    def _validate_crop_box(cls, view: list[float]) -> list[float]:
        if view[0] >= view[1] or view[2] >= view[3]:
            raise ValueError("the top edge must be above the bottom edge (top < bottom), and left < right")
        return view


class RolloutConfig(BaseConfig):
    """Experience collection."""

    slots: Annotated[int, Field(ge=1, le=4096)] = 32
    """Number of parallel environments; raised to four per worker with more than eight workers."""
    isolate: bool = False
    """Process isolation: one process per environment, for one that cannot be instantiated twice in a process."""
    patience: PositiveFloat = 60
    """Worker timeout in seconds. A worker that does not reply in that time is replaced."""
    furthest: bool = False
    """Max-progress reward shaping: reward only increases of the maximum return, so backtracking costs nothing."""
    life_loss_penalty: NonNegativeFloat = 0
    """Reward shaping: subtracted at each life loss, so that survival still matters where few rewards remain."""
    stall_steps: NonNegativeInt = 0
    """No-progress truncation: steps without progress after which a training episode ends. 0 disables it."""
    stall_reward: NonNegativeFloat = 10
    """No-progress threshold: the return must increase by more than this within `stall_steps`."""
    curriculum: list[str] = []
    """Curriculum levels: the only training levels until `curriculum_score` is reached."""
    curriculum_score: float = 3000
    """Curriculum threshold: the score that enables all training levels."""
    recording_starts: UnitInterval = 0
    """Demonstration resets: the fraction of training episodes that start from a state along a recording."""


class DataConfig(BaseConfig):
    """The world model's training data."""

    policies: Annotated[list[Literal["random", "jerk", "agent"]], Field(min_length=1)] = ["random"]
    """Behavior policies of the collect stage, which share its steps equally. `agent` needs `--world`."""
    first_steps: NonNegativeInt = 12_000
    """Initial dataset size: the steps that the collect stage stores."""
    round_steps: NonNegativeInt = 8_000
    """Dataset growth: the agent's steps that each iteration stores."""
    clip: Annotated[int, Field(ge=2, le=2500)] = 128
    """Segment length: the consecutive steps stored from one episode at a time."""
    hold: UnitInterval = 0.6
    """Sticky-action probability of the random policy."""
    buffer_steps: PositiveInt = 32_000
    """Chunk cache capacity: the steps held in RAM for training."""
    recent: UnitInterval = 0.75
    """Recency fraction: the part of the cache reserved for the newest data. The rest rotates through older data."""
    swap_share: UnitInterval = 0.08
    """Rotation fraction: the part of the rotating data that one rotation replaces, at least one chunk."""
    swap_epochs: PositiveFloat = 3
    """Rotation interval, in epochs over the cache."""
    dataset: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")] | None = None
    """Dataset name in `--store`. Unset: derived from the settings, so that compatible runs share a dataset."""
    time_share: UnitInterval = 0.08
    """Time limit of the collect stage, as a fraction of `minutes`."""


class ModelTrainingConfig(BaseConfig):
    first_updates: NonNegativeInt
    """Gradient updates in the first iteration."""
    round_updates: NonNegativeInt
    """Gradient updates in each later iteration."""
    batch: PositiveInt
    """Batch size, in frames (`vision`) or sequences (`memory`)."""
    learning_rate: PositiveFloat = 1.5e-3
    """Learning rate of Adam in the first iteration."""
    final_rate: UnitInterval
    """Learning-rate floor: the fraction of `learning_rate` to which later iterations decay."""
    time_share: UnitInterval
    """Time limit of this stage in one iteration, as a fraction of `minutes`."""


class VAEConfig(ModelTrainingConfig):
    """The variational autoencoder (VAE)."""

    first_updates: NonNegativeInt = 1500
    round_updates: NonNegativeInt = 150
    batch: PositiveInt = 32
    final_rate: UnitInterval = 0.1
    time_share: UnitInterval = 0.12
    frame_size: Annotated[int, Field(ge=16, le=256, multiple_of=16)] = 64
    """Image size: the side of the square observation, in pixels."""
    latents: LayerSize = 64
    """Latent dimension: the size of z."""
    channels: Annotated[list[LayerSize], Field(min_length=2, max_length=4)] = [32, 48, 64]
    """Encoder channels, for each stride-2 convolution."""
    patches: bool = True
    """Patch embedding: with the pixel-shuffle decoder, the first convolution has stride 4, which halves the cost."""
    deconvolutions: list[tuple[LayerSize, PositiveInt]] = []
    """Decoder layers: (channels, kernel size) of each transposed convolution. Empty: pixel-shuffle decoder."""
    loss: Literal["standardized", "squared", "cross_entropy"] = "standardized"
    """Reconstruction loss. `standardized` is squared error in units of the standard deviation from the mean frame."""
    beta: NonNegativeFloat = 10
    """KL weight: the β of a β-VAE."""
    kl_floor: NonNegativeFloat = 0
    """Free bits: the KL divergence that is not penalized, in nats per latent dimension."""
    motion: NonNegativeFloat = 2
    """Motion weight: the extra reconstruction weight of pixels that change in the next step."""
    spots: NonNegativeFloat = 1
    """Saliency loss weight: z predicts a max-pooled map that preserves one-pixel objects. Needs `standardized`."""
    decoded: Annotated[float, Field(gt=0, le=1)] = 0.25
    """Decoded fraction: with `spots`, the part of each batch that also gets the reconstruction loss."""
    bands: list[tuple[UnitInterval, UnitInterval, NonNegativeFloat]] = []
    """Row weights of the reconstruction loss: (top, bottom, weight) of each horizontal band, such as a dashboard."""


class MDNRNNConfig(ModelTrainingConfig):
    """The dynamics model: an LSTM with a mixture density output (MDN-RNN)."""

    first_updates: NonNegativeInt = 500
    round_updates: NonNegativeInt = 100
    batch: PositiveInt = 24
    final_rate: UnitInterval = 0.2
    time_share: UnitInterval = 0.08
    embedding: NonNegativeInt = 128
    """Input embedding size: the layer between (z, action) and the LSTM. 0 omits it."""
    hidden: LayerSize = 256
    """LSTM hidden size."""
    clock: Annotated[int, Field(ge=0, le=6)] = 4
    """Number of time features: saturating functions of the episode's step count that the policy receives with h."""
    head: NonNegativeInt = 256
    """Prediction head size: the layer between the LSTM and its outputs. 0 omits it."""
    gaussians: Annotated[int, Field(ge=1, le=64)] = 3
    """Mixture components per latent dimension."""
    predict_change: bool = True
    """Residual prediction: predict the change in z instead of the next z."""
    sequence: Annotated[int, Field(ge=2)] = 32
    """Sequence length for truncated backpropagation through time."""
    draw_latents: bool = False
    """Posterior sampling: sample z from the encoder's distribution for each batch instead of using its mean."""
    death_weight: PositiveFloat = 1
    """Positive-class weight in the loss of the termination head."""
    reset_steps: NonNegativeInt = 0
    """Recurrent-state reset interval, in steps of an episode. 0: only at the episode's start."""


class PredictorConfig(BaseConfig):
    """The frame predictor, which generates imagined frames, rewards and terminals."""

    widths: Annotated[list[LayerSize], Field(max_length=3)] = [48, 64, 96]
    """U-Net channels at each resolution. Empty: no frame predictor, so the MDN-RNN imagines."""
    time_share: Annotated[float, Field(ge=0, le=0.8)] = 0.35
    """Training time over the whole run, as a fraction of `minutes`."""
    round_updates: NonNegativeInt = 250
    """Gradient updates for each iteration, under a budget in `rounds` or `steps`."""
    batch: Annotated[int, Field(ge=2)] = 32
    """Batch size, in transitions."""
    learning_rate: PositiveFloat = 3e-3
    """Peak learning rate of Adam, which trains the heads and biases. Muon's is proportional to it."""
    buffer_steps: PositiveInt = 64_000
    """Cache size: the stored steps held in memory while it trains."""


class PolicyConfig(BaseConfig):
    """The policy, and how it is trained and selected."""

    learner: Literal["q_learning", "actor_critic", "cma"] = "q_learning"
    """Algorithm: Q(λ) with replay, PPO, or CMA-ES."""
    where: Literal["auto", "game", "dream"] = "auto"
    """Experience source: the real environment or imagined rollouts. `auto` is real, and PPO adds Dyna updates."""
    inputs: Literal["z", "zh", "zhc"] = "zh"
    """Policy features: the latent z, the LSTM's hidden state h, and its cell state c."""
    hidden: list[LayerSize] = [256, 128]
    """Hidden layer sizes of the policy MLP. Empty: a linear policy."""
    play_noise: UnitInterval = 0.5
    """Exploration scale in evaluation: 0 is greedy, 1 is as stochastic as in training. CMA-ES ignores it."""
    first_life_only: bool = True
    """Selection objective: rank agents and CMA-ES candidates by the score before the first life loss."""
    check_episodes: PositiveInt = 8
    """Validation episodes in the real environment for a policy trained by CMA-ES or on imagined rollouts."""


class RLAlgorithmConfig(BaseConfig):
    round_steps: PositiveInt = 32_768
    """Iteration length, in agent steps in the real environment."""
    segment: PositiveInt = 32
    """Rollout length: the steps that each environment advances between updates."""
    epochs: PositiveInt
    """Sample reuse: how many times each collected step is trained on."""
    batch: PositiveInt = 256
    """Minibatch size, in steps."""
    learning_rate: PositiveFloat = 1e-3
    """Initial learning rate of Adam. It decays linearly to a tenth over the budget."""
    discount: UnitInterval = 0.99
    """Discount factor γ."""
    trace: UnitInterval
    """λ of the multi-step return."""


class QLambdaConfig(RLAlgorithmConfig):
    """Peng's Q(λ) with a dueling network and a replay buffer."""

    epochs: PositiveInt = 16
    """Replay ratio: the replayed steps per collected step."""
    discount: UnitInterval = 0.995
    """Discount factor γ at the end of the budget."""
    trace: UnitInterval = 0.85
    """λ of the λ-return: 0 gives one-step TD targets, 1 gives Monte Carlo returns."""
    first_discount: UnitInterval = 0.975
    """Initial discount factor, annealed linearly to `discount`. A high one early on makes the policy passive."""
    after_death: UnitInterval = 0
    """Life-loss discount: the factor on the return after a life loss. It rises from 0 over half of the budget."""
    sharpen: Annotated[float, Field(ge=0, lt=1)] = 0.8
    """Advantage-learning coefficient: α in `target += α * (Q(s, a) - V(s))`, which increases the action gap."""
    temperature: PositiveFloat = 0.02
    """Softmax (Boltzmann) exploration temperature, in standard deviations of the return."""
    wander: UnitInterval = 0.01
    """Final ε of ε-greedy exploration in the real environment."""
    wander_updates: PositiveInt = 600
    """ε schedule: the updates over which ε would decay linearly from 1 to 0. It stops at `wander`."""
    play_wander: UnitInterval = 0.01
    """Evaluation ε, multiplied by `controller.play_noise`. It gets a greedy policy past a wait for a button."""
    replay_steps: Annotated[int, Field(ge=1000, le=10_000_000)] = 150_000
    """Replay buffer capacity, in steps."""


class PPOConfig(RLAlgorithmConfig):
    """Proximal policy optimization (PPO)."""

    epochs: PositiveInt = 6
    """PPO epochs per rollout."""
    trace: UnitInterval = 0.9
    """GAE λ."""
    clip: PositiveFloat = 0.2
    """PPO clip range ε of the probability ratio."""
    entropy: NonNegativeFloat = 0.02
    """Entropy bonus coefficient."""


class CMAESConfig(BaseConfig):
    """The covariance matrix adaptation evolution strategy (CMA-ES)."""

    population: Annotated[int, Field(ge=4, le=4096)] = 32
    """Population size."""
    rollouts: PositiveInt = 2
    """Episodes per candidate in each generation."""
    generations: PositiveInt = 5
    """Generations per iteration."""
    step_size: PositiveFloat = 0.1
    """Initial step size σ."""
    standardize: bool = True
    """Input standardization: search over standardized features, so that large constant ones do not dominate."""
    weight_decay: NonNegativeFloat = 0
    """Weight decay: the coefficient of a candidate's mean squared weight, subtracted from its shaped fitness."""
    ranks: Literal["overall", "per_level", "none"] = "overall"
    """Fitness shaping: centered ranks after averaging the episodes, before averaging (per level), or none."""
    check_every: PositiveInt = 1
    """Validation interval, in generations. Validation in the real environment selects the best policy."""


class ImaginationConfig(BaseConfig):
    """Imagined rollouts."""

    temperature: PositiveFloat = 1
    """Sampling temperature τ of the dynamics model. Above 1, rollouts are more stochastic than it predicts."""
    horizon: PositiveInt = 16
    """Imagination horizon, in steps."""
    starts: Literal["anywhere", "episode"] = "anywhere"
    """Start-state distribution: any stored step, or the first step of an episode."""
    warm_up: NonNegativeInt = 10
    """Burn-in length: the real steps that initialize the recurrent state when `starts` is `anywhere`."""
    deaths: Literal["drawn", "likely"] = "drawn"
    """Termination rule: sample from the predicted probability, or terminate when it exceeds 0.5."""
    batch: PositiveInt = 128
    """Imagined rollouts per batch of Q(λ) or PPO."""
    batches: PositiveInt = 150
    """Imagined batches per iteration."""


class EvaluationConfig(BaseConfig):
    """The evaluation and the report at the end of training."""

    episodes: NonNegativeInt = 16
    """Final evaluation episodes. A short time budget starts fewer."""
    baseline_episodes: NonNegativeInt = 8
    """Baseline-policy episodes, run at the start for the report."""
    report: bool = True
    """Report generation: run the diagnostics and write `report.html` when training ends."""


class Config(BaseConfig):
    """The task, the budget and the stages."""

    task: str
    """Environment name, such as `airstriker` or `gym:CartPole-v1`."""
    preset: str = "fast"
    """Preset that supplied the other values."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Random seed of the initial weights, the training episodes and all sampling."""
    minutes: Annotated[float, Field(gt=0, le=1e7)] | None = None
    """Wall-clock budget in minutes, summed across restarts."""
    rounds: PositiveInt | None = None
    """Budget in training iterations."""
    steps: PositiveInt | None = None
    """Budget in agent steps of training in the real environment."""
    stages: Annotated[list[Literal["collect", "vision", "memory", "controller"]], Field(min_length=1)] = [
        "collect",
        "vision",
        "memory",
        "controller",
    ]
    """Training stages that run when `--stages` is not given."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Numeric precision. `auto` selects bfloat16 where the hardware has it, and int8 inference for large networks."""
    game: EnvConfig = EnvConfig()
    rollout: RolloutConfig = RolloutConfig()
    data: DataConfig = DataConfig()
    vision: VAEConfig = VAEConfig()
    memory: MDNRNNConfig = MDNRNNConfig()
    predictor: PredictorConfig = PredictorConfig()
    controller: PolicyConfig = PolicyConfig()
    q_learning: QLambdaConfig = QLambdaConfig()
    actor_critic: PPOConfig = PPOConfig()
    search: CMAESConfig = CMAESConfig()
    dream: ImaginationConfig = ImaginationConfig()
    evaluation: EvaluationConfig = EvaluationConfig()

    @property
    def is_single_iteration(self) -> bool:
        """Whether each stage runs once, as in the publications, so that the world model is final after its stages."""
        return self.rounds == 1

    @model_validator(mode="after")
    def _validate_frame_size(self) -> Self:
        vision, output_size = self.vision, 1
        for _, kernel in vision.deconvolutions:
            output_size = 2 * (output_size - 1) + kernel
        if vision.deconvolutions and (output_size, vision.deconvolutions[-1][0]) != (vision.frame_size, 3):
            raise ValueError(
                f"vision.deconvolutions output {output_size} pixels and {vision.deconvolutions[-1][0]} channels, "
                f"but must output vision.frame_size ({vision.frame_size}) pixels and 3 channels"
            )
        if vision.deconvolutions and vision.frame_size < 3 * 2 ** len(vision.channels) - 2:
            raise ValueError(
                f"vision.frame_size ({vision.frame_size}) is too small for vision.channels {vision.channels}"
            )
        if not vision.deconvolutions and vision.frame_size % (stride := 2 ** (len(vision.channels) + vision.patches)):
            raise ValueError(
                f"vision.channels {vision.channels} need a vision.frame_size that is a multiple of {stride}"
            )
        return self
