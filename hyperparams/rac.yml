# Settings for rl_zoo3. Whatever an entry leaves out takes RAC's default.
# docs/results.md has what each entry reached.

default:
  n_timesteps: !!float 1e5
  policy: sb3_rac.policies.RACPolicy  # picks the extractor that suits the observations
  env_wrapper: sb3_rac.wrappers.observe_mask_if_any
  buffer_size: 200000

CartPole-v1: &short
  n_timesteps: !!float 1e4
  policy: MlpPolicy

Acrobot-v1: *short

Pendulum-v1:
  n_timesteps: 5000
  policy: MlpPolicy

LunarLander-v3:
  n_timesteps: !!float 6e4
  policy: MlpPolicy
  learning_rate: lin_3e-3
  batch_size: 128
  gamma: 0.995
  tau: 0.2
  n_steps: 3
  train_freq: 2
  target_entropy: auto_0.3
  actor_widening: 1  # an actor as sparse as its target can settle for hovering
  exploration_eps: 0.05
  policy_kwargs: {net_arch: [64, 64], dueling: 0.3}

MountainCar-v0:
  n_timesteps: !!float 3e4
  policy: MlpPolicy

FrozenLake-v1:
  n_timesteps: !!float 2e4
  policy: MlpPolicy
  learning_rate: lin_1e-3
  ent_coef: 0.002  # a larger bonus would pay more for wandering than the goal does
  exploration_eps: 0.2

MountainCarContinuous-v0:
  n_timesteps: !!float 2e4
  policy: MlpPolicy
  normalize: {norm_obs: true, norm_reward: false}
  learning_rate: !!float 3e-3
  learning_starts: 5000  # or the cost of pushing teaches it to stand still before it has seen the goal
  use_sde_at_warmup: true
  batch_size: 128
  gamma: 0.999
  tau: 0.05
  ent_coef: 0.1
  use_sde: true  # noise that is held for many steps is what finds the hilltop
  train_freq: 32
  gradient_steps: 16
  policy_kwargs: {net_arch: [64, 64], log_std_init: 0}

HalfCheetah-v4: &mujoco
  n_timesteps: !!float 1e6
  policy: MlpPolicy

HalfCheetah-v5: *mujoco
Hopper-v4: *mujoco
Hopper-v5: *mujoco
Walker2d-v4: *mujoco
Walker2d-v5: *mujoco
Ant-v4: *mujoco
Ant-v5: *mujoco
Humanoid-v4: *mujoco
Humanoid-v5: *mujoco

atari:
  n_timesteps: !!float 1e7
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  buffer_size: 1000000  # about 7.2 GB
  n_envs: 32
  learning_starts: 10000
  exploration_eps: 0.01
  exploration_decay_steps: 50000
