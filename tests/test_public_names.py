"""The names that programs may rely on. A released one is never removed."""

import importlib
import subprocess
import sys

import pytest

PUBLIC = {
    "replaysvc": """
        ActorInfo LearnerInfo
        Client Config ReplayError ReplaySample ReplayTimeout SampleInfo SpecError Step
        Transition adders config_from_tables connect datasets dump_config load_config
        open_checkpoint serve SavedReplay SavedTable Server TableInfo views RunningServer Weights
        Ragged Buffer mix
    """,
    "replaysvc.adders": """
        DEFAULT_PRIORITY_TABLE Adder AdderStats BlockPriority EndBehavior EpisodeAdder
        NStepTransitionAdder SequenceAdder Step VectorAdder AdderOptions
    """,
    "replaysvc.datasets": """
        Batches SarsaTransition importance_weights make_reverb_dataset n_step_transitions
        one_step_transitions sarsa_transitions split_burn_in valid_transitions
        Contents FieldStatistics PassOptions ReadOptions
    """,
    "replaysvc.views": """
        Hindsight NStep View Window
    """,
    "replaysvc.gym": """
        autoreset_mode record spec_from_space
    """,
    "replaysvc.formats": """
        Report export_dataset import_dataset starter_file
    """,
    "replaysvc.testing": """
        assert_matches fake_batches fake_dataset
    """,
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these_and_all_load(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, public) for public in module.__all__)


def test_no_public_name_loads_a_framework():
    heavy = {"tensorflow", "reverb", "jax", "torch", "gymnasium"}
    code = f"from replaysvc import *; import sys; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_public_modules_need_no_import_of_their_own():
    code = f"import replaysvc; print(len([{', '.join(PUBLIC)}]))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{len(PUBLIC)}\n"
