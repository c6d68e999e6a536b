"""Rewrites whose partner is in another file."""

from tests.support.rewriting import APPEND, attention

FORWARD = "\n".join(f"    {line}" for line in attention(APPEND, header="").splitlines()[2:])
MODULE = f"""from transformers import LlamaConfig
class Mine(nn.Module):
    def __init__(self, config):
        super().__init__()
{FORWARD}
"""
SWAP = "from lib import Mine as New\nfor layer in layers:\n    layer.self_attn = New(config)\n"
POLICY = "def trim(past_key_values):\n    return [(k[:, :, 1:], v[:, :, 1:]) for k, v in past_key_values]\n"
LOOP = "import transformers\nfrom policy import trim\nmodel(x, past_key_values=trim(model(x).past_key_values))\n"


def test_the_index_reaches_subclasses_and_swaps_in_other_files(project, command):
    sub = (
        "from .core import Mine\nclass Sub(Mine):\n    def __init__(self, config):\n        super().__init__(config)\n"
    )
    root = project(
        {"lib/core.py": MODULE, "lib/__init__.py": "from .core import Mine\n", "lib/sub.py": sub, "swap.py": SWAP}
    )
    assert command(".").status == 0
    assert "super().__init__(config, layer_idx=layer_idx)" in (root / "lib/sub.py").read_text()
    assert "New(config, layer_idx=layer.self_attn.layer_idx)" in (root / "swap.py").read_text()
    assert command("--check", ".").status == 0


def test_a_swap_outside_the_run_is_reported_and_can_be_migrated_later(project, command):
    root = project({"lib.py": MODULE, "swap.py": SWAP})
    result = command("lib.py")
    assert (result.status, (root / "swap.py").read_text()) == (1, SWAP)
    assert "swap.py:1: this file is not part of the run" in result.out
    assert command("swap.py").status == 0
    assert "layer_idx=" in (root / "swap.py").read_text()


def test_a_swap_stays_if_its_class_does(project, command):
    root = project({"lib.py": MODULE.replace("dim=2", "dim=1"), "swap.py": SWAP})
    assert command(".").status == 1
    assert (root / "swap.py").read_text() == SWAP


def test_a_module_built_for_no_known_layer_is_reported(project, command):
    project({"lib.py": MODULE, "use.py": "from lib import Mine\nspare = Mine(config)\n"})
    assert "use.py:3: cannot tell which layer" in command(".").out


def test_a_file_that_never_names_transformers_is_tied_to_it_by_its_importer(project, command):
    root = project({"policy.py": f"import einops\n{POLICY}"})
    assert "nothing ties its cache to transformers" in command(".").err
    assert (root / "policy.py").read_text().endswith(POLICY)
    project({"loop.py": LOOP})
    assert command(".").status == 0
    assert "return as_cache(" in (root / "policy.py").read_text()
    assert (root / "loop.py").read_text() == LOOP


def test_a_function_with_no_sign_of_a_cache_keeps_its_pairs(project, command):
    policy = POLICY.replace("past_key_values", "layers")
    root = project({"policy.py": policy, "loop.py": LOOP})
    assert command(".").status == 0
    assert (root / "policy.py").read_text() == policy
    assert "as_cache(trim(as_pairs(model(x).past_key_values)))" in (root / "loop.py").read_text()


def test_callers_of_a_tuple_model_keep_their_tuples(project, command):
    model = f"""{MODULE}
from transformers import PreTrainedModel
class Model(PreTrainedModel):
    def __init__(self, config):
        self.attn = Mine(config)
    def forward(self, input_ids, past_key_values=None):
        return self.attn(input_ids, past_key_value=past_key_values[0])
"""
    root = project({"own.py": model, "use.py": "from own import Model\nn = model(x).past_key_values[0][0].shape[2]\n"})
    result = command(".")
    assert "keeps a tuple cache of its own" in result.out
    assert "the tuple cache of the model in own.py" in result.out
    assert "layer_idx" not in (root / "own.py").read_text()


def test_files_that_import_each_other(project, command):
    root = project({"lib.py": f"import swap\n{MODULE}", "swap.py": SWAP})
    assert command(".").status == 0
    assert "layer_idx=" in (root / "swap.py").read_text()


def test_a_copy_of_transformers_is_left_alone(project, command):
    project({"third_party/transformers/modeling_utils.py": "", "third_party/transformers/models/mine.py": MODULE})
    assert command("--check", ".").status == 0


def test_a_policy_that_knows_no_other_library_is_taken_at_its_word(project, command):
    root = project(
        {"policy.py": POLICY, "own/policy.py": POLICY, "own/model.py": "import policy\nclass M(nn.Module): ..."}
    )
    command(".")
    assert "as_cache" in (root / "policy.py").read_text()
    assert (root / "own/policy.py").read_text() == POLICY


def test_attention_that_another_file_calls_itself_is_left(project, command):
    block = """from lib import Mine
class Block(nn.Module):
    def __init__(self, config):
        self.attn = Mine(config)
    def forward(self, x, past):
        return self.attn(x, past_key_value=past)
"""
    root = project(
        {"lib.py": MODULE, "block.py": block, "free.py": attention(APPEND), "use.py": "import free\nfree.forward(m, x)"}
    )
    result = command(".")
    assert "also called directly, in block.py" in result.out
    assert "also called directly, in use.py" in result.out
    assert (root / "block.py").read_text() == block


def test_an_unrelated_class_of_the_same_name_is_not_stranded(project, command):
    project({"lib.py": MODULE, "other/twin.py": MODULE})
    assert command("lib.py").status == 0


def test_what_depends_on_run_time_values_gets_a_note_in_an_old_project(project, command):
    start = """import transformers
model = transformers.AutoModelForCausalLM.from_pretrained(name)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
other = transformers.LlamaForCausalLM.from_pretrained(name, torch_dtype=dtype)
model(x, output_attentions=True)
"""
    project({"start.py": start})
    assert "note" not in command(".").err
    project({"cut.py": "import transformers\nn = model(x).past_key_values[0][0].size(k_seq_dim)\n"})
    result = command(".")
    notes = [line.partition(": note: ") for line in result.err.splitlines() if ": note: " in line]
    assert (result.status, [where for where, _, _ in notes]) == (0, ["cut.py:3", "start.py:2", "start.py:5"])
