"""A prioritized 5-step double DQN on CartPole, in TensorFlow."""

import argparse
from pathlib import Path

import gymnasium
import numpy as np
import tensorflow as tf

import replaysvc
import replaysvc.gym
from replaysvc.datasets import importance_weights

TABLE = "transitions"
DISCOUNT = 0.99  # as in the YAML file
NUM_ENVS = 8


def make_network():
    hidden = [tf.keras.layers.Dense(128, "relu") for _ in range(2)]
    return tf.keras.Sequential([tf.keras.Input([4]), *hidden, tf.keras.layers.Dense(2)])


def train(replay, steps, seed):
    tf.keras.utils.set_random_seed(seed)
    random = np.random.default_rng(seed)
    online, target = make_network(), make_network()
    optimizer = tf.keras.optimizers.Adam(1e-3)
    samples = iter(replay.dataset(TABLE, batch_size=128))

    @tf.function
    def act(observations):
        return tf.argmax(online(observations), axis=1)

    @tf.function
    def learn():
        info, batch = next(samples)
        best = act(batch.next_observation)
        bootstrap = tf.gather(target(batch.next_observation), best, batch_dims=1)
        returns = batch.reward + DISCOUNT * batch.discount * bootstrap
        weights = importance_weights(info, beta=0.4)
        with tf.GradientTape() as tape:
            errors = returns - tf.gather(online(batch.observation), batch.action, batch_dims=1)
            loss = tf.reduce_mean(weights * tf.square(errors))
        variables = online.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        replay.update_priorities(TABLE, info.key, tf.abs(errors))

    envs = gymnasium.make_vec("CartPole-v1", NUM_ENVS, vectorization_mode="sync")
    # New items enter at the largest priority so far, so each is soon sampled.
    envs = replaysvc.gym.record(envs, replay, TABLE, priority="max")
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs, buffer_length=20)
    observations, _ = envs.reset(seed=seed)
    for step in range(1, steps + 1):
        explore = random.random(NUM_ENVS) < max(0.02, 1 - step / 1500)
        actions = np.where(explore, random.integers(2, size=NUM_ENVS), act(observations))
        observations, *_ = envs.step(actions)
        if step > 100:
            learn()
        if step % 50 == 0:
            target.set_weights(online.get_weights())
        if step % 500 == 0 or step == steps:
            print(f"step {step}: mean return {np.mean(envs.return_queue):.1f}", flush=True)
    envs.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    with (
        replaysvc.serve(Path(__file__).with_suffix(".yaml")) as server,
        replaysvc.connect(server.address) as replay,
    ):
        train(replay, **vars(parser.parse_args()))
