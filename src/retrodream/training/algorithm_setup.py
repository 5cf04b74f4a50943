"""Maps `controller.learner` and `controller.where` to an algorithm and the stage that runs it."""

from pathlib import Path

from retrodream.algorithms.cma_es import CMAES
from retrodream.algorithms.dyna import DynaPPO
from retrodream.algorithms.ppo import PPO
from retrodream.algorithms.q_lambda import QLambda
from retrodream.config.schema import PolicyConfig
from retrodream.data.replay_buffer import PersistentReplayBuffer
from retrodream.models.agent import AgentModel
from retrodream.models.q_network import DuelingQNetwork
from retrodream.models.stochastic_policy import StochasticPolicy
from retrodream.training.migrations import migrate_replay_rows
from retrodream.training.stages.evolution import EvolutionStage
from retrodream.training.stages.policy import ImaginationStage, OnlineStage, PolicyStage, PolicyStageInputs
from retrodream.utils.serialization import StateDict


def create_policy_stage(
    inputs: PolicyStageInputs, replay_directory: Path
) -> tuple[PolicyStage, PersistentReplayBuffer | None]:
    config, model, device, head = inputs.config, inputs.model, inputs.device, inputs.model.policy_head
    learner, where = config.controller.learner, config.controller.where
    if learner == "cma":
        return EvolutionStage(inputs, CMAES(head, config.search)), None
    if learner == "q_learning":
        assert isinstance(head, DuelingQNetwork)
        if where == "dream" and not model.predictor:  # latent steps are cheaper to generate than to replay
            return ImaginationStage(inputs, QLambda(head, config.q_learning, device, None)), None
        sizes = config.q_learning.replay_steps, head.feature_size, model.spec.actions.size
        buffer = PersistentReplayBuffer(replay_directory, migrate_replay_rows, *sizes)
        algorithm = QLambda(head, config.q_learning, device, buffer)
        if where == "dream":
            return ImaginationStage(inputs, algorithm), buffer
        return OnlineStage(inputs, algorithm, config.q_learning), buffer
    assert isinstance(head, StochasticPolicy)
    if where == "dream":
        return ImaginationStage(inputs, PPO(head, config, device, epoch_count=1)), None
    if where == "game":
        return OnlineStage(inputs, PPO(head, config, device, config.actor_critic.epochs), config.actor_critic), None
    dyna = DynaPPO(model, device, lambda gain: inputs.logger.log_metrics("dream", {"gain": gain}, is_forced=True))
    return OnlineStage(inputs, dyna, config.actor_critic), None


def load_search_distribution(model: AgentModel, agent_state: StateDict) -> CMAES | None:
    """Return the CMA-ES state that was saved with an agent, if it has one."""
    if model.config.controller.learner != "cma" or "algorithm" not in agent_state:
        return None
    search = CMAES(model.policy_head, model.config.search)
    search.load_state_dict(agent_state["algorithm"])
    return search


def describe_algorithm(config: PolicyConfig) -> str:
    name = {"q_learning": "Q-learning", "actor_critic": "actor-critic", "cma": "CMA-ES"}[config.learner]
    auto = "game, and in the dream while that helps" if config.learner == "actor_critic" else "game"
    return f"{name} in the {config.where.replace('auto', auto)}"
