"""Whether reusing fetched segments harms learning: `python -m benchmarks.learning`.

One double DQN learns CartPole from 3-step transitions, with one update for each step. Only the
replay differs. Samples are drawn from unseeded generators, so no two runs are identical.
"""

import argparse
import itertools

import gymnasium
import matplotlib.pyplot as plt
import numpy as np

import replaysvc
import replaysvc.gym
from replaysvc import views

N_STEPS, DISCOUNT, BATCH_SIZE, LEARNING_RATE = 3, 0.99, 64, 5e-4
RANDOM_STEPS, EXPLORING_STEPS, LEAST_EPSILON, TARGET_EVERY = 1000, 5000, 0.05, 100
LAYERS = [(4, 64), (64, 64), (64, 2)]
POINT_EVERY, EPISODES_A_POINT = 250, 10

N_STEP = {"steps": N_STEPS, "discount": DISCOUNT, "short_starts": False}
CONFIG = {
    "environment": {
        "observation": {"shape": [4], "dtype": "float32"},
        "action": {"shape": [], "dtype": "int64"},
    },
    "tables": {
        "steps": {"steps": {"max_window": 8}, "max_size": 100_000},
        "transitions": {"n_step": N_STEP, "max_size": 100_000},
    },
}
VIEW = views.NStep(N_STEPS, DISCOUNT)
REPLAYS = {
    "n-step table": ("transitions", {}),
    "step table, reuse=1": ("steps", {"view": VIEW, "reuse": 1}),
    "step table, default reuse": ("steps", {"view": VIEW}),
}


def activations(weights, x):
    """The input of each layer, and then the Q-values. A layer's last row is its bias."""
    inputs = [x]
    for layer in weights[:-1]:
        inputs.append(np.maximum(inputs[-1] @ layer[:-1] + layer[-1], 0))
    return inputs, inputs[-1] @ weights[-1][:-1] + weights[-1][-1]


class Agent:
    def __init__(self, random):
        self.weights = [np.float32(random.normal(0, m**-0.5, (m + 1, n))) for m, n in LAYERS]
        self.moments = [np.zeros((2, *layer.shape), np.float32) for layer in self.weights]
        self.updates = 0

    def act(self, observations):
        return activations(self.weights, observations)[1].argmax(-1)

    def learn(self, batch):
        if self.updates % TARGET_EVERY == 0:
            self.target = [layer.copy() for layer in self.weights]
        self.updates += 1
        rows, following = np.arange(BATCH_SIZE), batch.next_observation
        bootstrap = activations(self.target, following)[1][rows, self.act(following)]
        returns = batch.reward + DISCOUNT * batch.discount * bootstrap
        inputs, values = activations(self.weights, batch.observation)
        error = np.zeros_like(values)  # the gradient of the squared error, passed back by layer
        error[rows, batch.action] = (values[rows, batch.action] - returns) / BATCH_SIZE
        rate = LEARNING_RATE * (1 - 0.999**self.updates) ** 0.5 / (1 - 0.9**self.updates)
        for index in reversed(range(len(LAYERS))):
            layer, x, (mean, square) = self.weights[index], inputs[index], self.moments[index]
            gradient = np.vstack([x.T @ error, error.sum(0)])
            error = (error @ layer[:-1].T) * (x > 0)
            # Adam. The offsets keep idle units' moments from becoming subnormal, which is slow.
            mean += 0.1 * (gradient + 1e-20 - mean)
            square += 0.001 * (gradient**2 + 1e-20 - square)
            layer -= rate * mean / (np.sqrt(square) + 1e-8)


def train(replay, table, options, seed, steps):
    """The mean return of the latest episodes, every `POINT_EVERY` steps."""
    random, curve = np.random.default_rng(seed), []
    agent = Agent(random)
    replay.clear(table)
    recorder = replaysvc.gym.record(gymnasium.make("CartPole-v1"), replay, table)
    env = gymnasium.wrappers.RecordEpisodeStatistics(recorder, EPISODES_A_POINT)
    observation, _ = env.reset(seed=seed)
    with env, replay.batches(table, BATCH_SIZE, **options) as batches:
        for step in range(1, steps + 1):
            epsilon = np.interp(step, [RANDOM_STEPS, EXPLORING_STEPS], [1, LEAST_EPSILON])
            action = random.integers(2) if random.random() < epsilon else agent.act(observation)
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                observation, _ = env.reset()
            if step > RANDOM_STEPS:
                agent.learn(next(batches).data)
            if step % POINT_EVERY == 0:
                curve.append(np.mean(env.return_queue))
    return curve


def standard_error(runs):
    return runs.std(0, ddof=1) / len(runs) ** 0.5


def report(title, scores):
    print(f"\n{title}: mean, its standard error, and the range over seeds")
    for name, each in scores.items():
        spread = f"{standard_error(each):.0f}  ({each.min():.0f} to {each.max():.0f})"
        print(f"  {name:<28}{each.mean():4.0f} ± {spread}")
    for first, second in itertools.combinations(scores, 2):
        gaps = scores[second] - scores[first]  # runs of one seed share their first weights
        print(f"  [{second}] - [{first}]: {gaps.mean():+.0f} ± {standard_error(gaps):.0f}")


def draw(curves, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "replaysvc", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for (name, runs), colour in zip(curves.items(), ["#555555", "#c1662f", "#2a6f97"], strict=True):
        steps = POINT_EVERY * np.arange(1, runs.shape[1] + 1)
        mean, error = runs.mean(0), standard_error(runs)
        axes.plot(steps, mean, color=colour, label=name)
        axes.fill_between(steps, mean - error, mean + error, color=colour, alpha=0.15, linewidth=0)
    axes.set_title(f"Double DQN on CartPole: mean of {len(runs)} seeds, ± one standard error")
    axes.set(xlabel="environment steps", ylabel=f"return of the last {EPISODES_A_POINT} episodes")
    axes.set(xlim=(0, steps[-1]), ylim=(0, None))
    axes.legend(frameon=False, loc="upper left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=12, help="runs with each replay")
    parser.add_argument("--steps", type=int, default=12_000, help="environment steps in a run")
    parser.add_argument("--chart", help="where to draw the curves, such as docs/learning.svg")
    options = parser.parse_args()
    if options.seeds < 2 or options.steps <= RANDOM_STEPS:
        parser.error(f"--seeds must be at least 2, and --steps over {RANDOM_STEPS}")
    runs = {name: [] for name in REPLAYS}
    with replaysvc.serve(CONFIG) as server, replaysvc.connect(server.address) as replay:
        # By turns, so that a change in the machine's load falls on all of them.
        for seed, name in itertools.product(range(options.seeds), REPLAYS):
            curve = train(replay, *REPLAYS[name], seed, options.steps)
            runs[name].append(curve)
            print(f"seed {seed}, {name}:", *(f"{point:.0f}" for point in curve), flush=True)
    curves = {name: np.array(each) for name, each in runs.items()}
    report("Over the whole run", {name: each.mean(1) for name, each in curves.items()})
    report("At the end", {name: each[:, -1] for name, each in curves.items()})
    if options.chart:
        draw(curves, options.chart)


if __name__ == "__main__":
    main()
