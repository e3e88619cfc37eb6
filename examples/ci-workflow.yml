# Copy to .github/workflows/replay.yml, and name your own environment.
# If the tables have extras, add `--extras module:name`. `# accept:` in replay.yaml passes a change.
name: replay
on: pull_request
permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2  # the pull request merged, and its base
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # Needs replaysvc's base install and the environment: no TensorFlow, no Reverb.
      - run: pip install -r requirements.txt
      - name: Compare replay.yaml with the environment and with the base branch
        run: |
          base=$(git ls-tree --name-only HEAD^ replay.yaml)  # empty if the file is new
          if [ -n "$base" ]; then git show HEAD^:./replay.yaml; else cat replay.yaml; fi > "$RUNNER_TEMP/old.yaml"
          replaysvc check replay.yaml --env CartPole-v1 --against "$RUNNER_TEMP/old.yaml" --format github
