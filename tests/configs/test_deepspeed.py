import pytest

from pytest_zero3 import Zero3Error
from pytest_zero3.configs.deepspeed import adopt_config, build_config


def test_overrides_merge_and_none_removes():
    overrides = {
        "zero_optimization": {"reduce_bucket_size": 5},
        "stage3_gather_16bit_weights_on_model_save": None,
        "offload_param": {"device": "cpu"},
        "bf16": {"enabled": True},
    }
    config = build_config(3, overrides)
    zero = config["zero_optimization"]
    assert (zero["stage"], zero["reduce_bucket_size"]) == (3, 5)
    assert zero["stage3_param_persistence_threshold"] == 0
    assert zero["offload_param"] == {"device": "cpu"}
    assert "stage3_gather_16bit_weights_on_model_save" not in zero
    assert config["bf16"] == overrides["bf16"]
    assert config["bf16"] is not overrides["bf16"]


def test_a_users_config_gains_only_the_stage(tmp_path):
    (path := tmp_path / "ds.json").write_text(
        '{\r\n// mine\r\n"train_batch_size": 4,\r\n}', encoding="utf-8-sig"
    )
    assert adopt_config(3, path) == {"train_batch_size": 4, "zero_optimization": {"stage": 3}}


def test_a_config_that_cannot_be_read_is_named(tmp_path):
    (path := tmp_path / "ds.json").write_text('{"train_batch_size": [4')
    with pytest.raises(Zero3Error, match=r"ds\.json: .*give a DeepSpeed config"):
        adopt_config(3, path)


def test_every_key_of_deepspeeds_zero_section_lands_there():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    fields = DeepSpeedZeroConfig.model_fields
    keys = {*fields, *(field.alias for field in fields.values() if field.alias)}
    config = build_config(3, dict.fromkeys(keys, 1))
    assert "round_robin_gradients" in keys
    assert config["zero_optimization"].keys() == keys
    assert config.keys() == build_config(3, {}).keys()
