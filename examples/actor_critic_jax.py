"""An on-policy actor-critic on CartPole, in JAX. Its rollouts pass through a queue."""

import argparse
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import replaysvc
import replaysvc.gym
from replaysvc.datasets import n_step_transitions

TABLE = "rollouts"
DISCOUNT = 0.98
NUM_ENVS = BATCH_SIZE = 16


def make_network(random, outputs):
    shapes = [(4, 64), (64, 64), (64, outputs)]
    return [(random.normal(0, m**-0.5, (m, n)), np.zeros(n)) for m, n in shapes]


def apply(layers, x):
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    weights, bias = layers[-1]
    return x @ weights + bias


@jax.jit
def log_policy(params, observations):
    return jax.nn.log_softmax(apply(params["actor"], observations))


def loss(params, sequences):
    batch, valid = n_step_transitions(sequences, steps=20, discount=DISCOUNT)
    value, bootstrap = (
        10 * apply(params["critic"], observations)[..., 0]
        for observations in (batch.observation, batch.next_observation)
    )
    returns = jax.lax.stop_gradient(batch.reward + DISCOUNT * batch.discount * bootstrap)
    log_probs = log_policy(params, batch.observation)
    log_prob = jnp.take_along_axis(log_probs, batch.action[..., None], axis=-1)[..., 0]
    # The policy may have moved a little since it acted.
    ratio = jnp.minimum(1, jnp.exp(log_prob - batch.extras["log_prob"]))
    advantage = jax.lax.stop_gradient(ratio * (returns - value))
    return jnp.mean((returns - value) ** 2 - advantage * log_prob, where=valid)


@jax.jit
def learn(params, squares, sequences):
    """One step of RMSProp."""
    grads = jax.grad(loss)(params, sequences)
    tree_map = jax.tree_util.tree_map
    squares = tree_map(lambda s, g: 0.9 * s + 0.1 * g**2, squares, grads)
    params = tree_map(lambda p, g, s: p - 1e-3 * g / (s**0.5 + 1e-5), params, grads, squares)
    return params, squares


def train(replay, steps, seed):
    random = np.random.default_rng(seed)
    params = {"actor": make_network(random, 2), "critic": make_network(random, 1)}
    squares = jax.tree_util.tree_map(jnp.zeros_like, params)
    samples = replay.jax_batches(TABLE, BATCH_SIZE)

    recorder = replaysvc.gym.record(
        gymnasium.make_vec("CartPole-v1", NUM_ENVS, vectorization_mode="sync"), replay, TABLE
    )
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(recorder, buffer_length=20)
    observations, _ = envs.reset(seed=seed)
    for step in range(1, steps + 1):
        log_probs = np.asarray(log_policy(params, observations))
        actions = np.argmax(log_probs + random.gumbel(size=log_probs.shape), axis=1)
        recorder.set_extras({"log_prob": log_probs[np.arange(NUM_ENVS), actions]})
        observations, *_ = envs.step(actions)
        # One thread both adds and samples, so it asks before it would wait.
        while step % 5 == 0 and replay.can_sample(TABLE, BATCH_SIZE):
            params, squares = learn(params, squares, next(samples).data)
        if step % 1000 == 0 or step == steps:
            print(f"step {step}: mean return {np.mean(envs.return_queue):.1f}", flush=True)
    envs.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    with (
        replaysvc.serve(Path(__file__).with_suffix(".yaml")) as server,
        replaysvc.connect(server.address) as replay,
    ):
        train(replay, **vars(parser.parse_args()))
