import pytest
from hypothesis import given
from hypothesis import strategies as st

from afdserve.config import KEY_ALIASES, Endpoint, from_additional_config, parse_config
from afdserve.errors import ConfigError
from afdserve.placement import shard_experts


def test_defaults():
    config = parse_config({})
    assert (config.role, config.connector, config.async_mode) == ("attention", "auto", False)
    assert config.endpoints() == [Endpoint("127.0.0.1", 1239)]
    assert (config.afd_process_group_timeout_s, config.recovery_timeout_s) == (600, 600)


@pytest.mark.parametrize("additional", [None, {}, {"other": 1}])
def test_without_the_afd_key_nothing_is_configured(additional):
    assert from_additional_config(additional) is None


@pytest.mark.parametrize(
    ("written", "field", "meant"),
    [
        ({"async": "true"}, "async_mode", True),
        ({"async_dp": "False"}, "async_mode", False),
        ({"num_ffn_ranks": " 2"}, "num_ffn_ranks", 2),
        ({"afd_port": "2000"}, "port", 2000),
        ({"afd_role": "FFN"}, "role", "ffn"),
        ({"port": None}, "port", 1239),
        ({"ffn_devices": "0, 1"}, "ffn_devices", (0, 1)),
        ({"ffn_devices": "CPU"}, "ffn_devices", ("cpu",)),
        ({"ffn_devices": 3}, "ffn_devices", (3,)),
        ({"ffn_ranks": ["0-2", 5]}, "ffn_ranks", (0, 1, 2, 5)),
        ({"ffn_endpoints": "a:1, [::1]:2,"}, "ffn_endpoints", (("a", 1), ("::1", 2))),
    ],
)
def test_values_are_read_as_people_mean_them(written, field, meant):
    assert getattr(parse_config(written), field) == meant


@pytest.mark.parametrize(
    ("name", "transport", "is_async"),
    [
        ("P2pNcclAFDConnector", "auto", False),
        ("DeepEPM2NAFDConnector", "auto", False),
        ("GpuAsyncAFDConnector", "auto", True),
        ("CAMP2pAFDConnector", "collective", False),
        ("P2pHcclAFDConnector", "collective", False),
        ("CAMAsyncAFDConnector", "collective", True),
    ],
)
def test_existing_connector_names(name, transport, is_async):
    config = parse_config({"connector": name})
    assert (config.connector, config.async_mode) == (transport, is_async)


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ("attention", "must be a JSON object"),
        ({"num_fnn_ranks": 2}, "Did you mean 'num_ffn_ranks'"),
        ({"connector": "netwrok"}, "Did you mean 'network'"),
        ({"num_ffn_ranks": "two"}, "'num_ffn_ranks' cannot be 'two'"),
        ({"num_ffn_ranks": 0}, ">= 1"),
        ({"num_ffn_ranks": True}, "cannot be True"),
        ({"async": "maybe"}, "'async' cannot be"),
        ({"port": 1, "afd_port": 2}, "alias disagree"),
        ({"port": 65535, "num_ffn_ranks": 2}, "Lower the port"),
        ({"ffn_endpoints": "host"}, "not host:port"),
        ({"ffn_endpoints": ["a:1", "a:1"]}, "listed twice"),
        ({"ffn_endpoints": "a:1", "num_ffn_ranks": 2}, "1 addresses for 2"),
        ({"ffn_ranks": "3-1"}, "range such as"),
        ({"connector": "CAMAsyncAFDConnector", "async": False}, "always async"),
        ({"connector": "collective", "ffn_replicas": 2}, "cannot use replicas"),
        ({"connector_extra_config": {"lane_tokens": 10**6}}, "lane_tokens"),
    ],
)
def test_mistakes_are_named(written, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse_config(written)


def test_settings_with_no_effect_get_a_warning_each():
    config = parse_config(
        {"compute_gate_on_attention": False, "connector_extra_config": {"quant_mode": 1}}
    )
    assert len(config.notes) == 2 and "quant_mode" in config.notes[1]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)
KEYS = [
    *KEY_ALIASES,
    "ffn_endpoints",
    "ffn_devices",
    "recovery_timeout_s",
    "connector_extra_config",
]


@given(st.dictionaries(st.sampled_from(KEYS), JSON, max_size=2))
def test_any_json_gives_usable_settings_or_a_config_error(written):
    try:
        config = parse_config(written)
    except ConfigError as error:
        assert any(KEY_ALIASES.get(key, key) in str(error) for key in written)
    else:
        assert config.endpoints() and config.recovery_timeout_s > 0


@given(st.integers(1, 512), st.data())
def test_shards_cover_the_experts_once_and_evenly(experts, data):
    shards = data.draw(st.integers(1, experts))
    held = [shard_experts(shard, shards, experts) for shard in range(shards)]
    assert [expert for shard in held for expert in shard] == list(range(experts))
    assert max(map(len, held)) - min(map(len, held)) <= 1


def test_more_shards_than_experts_are_refused():
    with pytest.raises(ConfigError, match="9 FFN ranks are more than the model's 8 experts"):
        shard_experts(0, 9, 8)
