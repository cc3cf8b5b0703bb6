"""Three pretrained models, each from its own file: against its framework, in int8, and saved."""

import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from helpers import optional
from helpers.models.stacks import assert_same_bits, distance, module, torch_results
from helpers.paths import ROOT

import rnnl

EXAMPLES = ROOT / "examples"
speakers, pronounce = (runpy.run_path(EXAMPLES / name) for name in ("speakers.py", "pronounce.py"))


@pytest.fixture(scope="module")
def sounds():
    """Five recordings of one speaker, then five of another."""
    found = [speakers["read_wav"](path) for path in sorted(optional.speech_folder().glob("*/*.wav"))]
    assert len(found) == 10
    return found


def silero(name):
    return optional.package_file("silero-vad", f"silero_vad/data/{name}")


def check_int8_and_files(name, model, samples, others, folder):
    """``others`` are keyword arguments of calls, on input that is not among the samples."""
    small = rnnl.quantize(model, samples)
    error = distance(*([each(**call)[0] for call in others] for each in (small, model)))
    print(
        f"{name}: {error:.2%} on new input, {small.report.error:.2%} on the samples, {small.report.int8_share:.1%} int8"
    )
    assert error < 0.05
    arrays = [array for layer in small.layers for key, array in layer.weights.items() if key.startswith("weights")]
    share = sum(array.size for array in arrays if array.dtype == np.int8) / sum(array.size for array in arrays)
    assert small.report.int8_share == share >= 0.95
    for each in (model, small):
        each.save(folder / "model")
        assert_same_bits(rnnl.load(folder / "model")(**others[0]), each(**others[0]))


def test_silero_vad(sounds, tmp_path):
    path = silero("silero_vad_16k_sequence.onnx")
    whole, model = onnx.load(path), rnnl.from_onnx(path)
    (lstm,) = (node for node in whole.graph.node if node.op_type == "LSTM")
    whole.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, (lstm.input[0], lstm.output[0])))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(whole.SerializeToString(), options)
    h = c = np.zeros((1, 1, 128), np.float32)
    inputs, state = [], None
    for sound in sounds:  # as one stream
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound, (64, 0)), 576)[::512]
        _, h, c, x, y = session.run(None, {"input": np.float32(frames), "h": h, "c": c})
        ours, state = model(x, state)
        assert max(distance(ours, y[:, 0]), distance(state[0], h), distance(state[1], c)) < 1e-5
        inputs.append(x)
    check_int8_and_files("silero-vad", model, inputs[:5], [{"x": x} for x in inputs[5:]], tmp_path)


def test_silero_vads_other_files():
    x = np.random.default_rng(0).random((20, 1, 128), np.float32)
    rnn, path = module("LSTM", 128, 128), silero("silero_vad_16k.safetensors")
    weights = safetensors.torch.load_file(path)
    rnn.load_state_dict({name: weights[f"lstm_cell.{name.removesuffix('_l0')}"] for name in rnn.state_dict()})
    assert distance(rnnl.from_torch(path)(x), torch_results(rnn, x)) < 1e-5

    with pytest.raises(rnnl.InvalidArguments, match=r"candidates ('[^']+LSTM', ){4}got None"):
        rnnl.from_onnx(silero("silero_vad.onnx"))
    nested = rnnl.from_onnx(silero("silero_vad.onnx"), node="If_0_then_branch__Inline_0__/decoder/rnn/LSTM")
    assert_same_bits(nested(x), rnnl.from_onnx(silero("silero_vad_16k_sequence.onnx"))(x))
    with pytest.raises(rnnl.InvalidArguments, match="no RNN, LSTM or GRU node"):
        rnnl.from_onnx(silero("silero_vad_op18_ifless.onnx"))


def test_resemblyzer(sounds, tmp_path):
    path = optional.package_file("resemblyzer", "resemblyzer/pretrained.pt")
    model, rnn = rnnl.from_torch(path), module("LSTM", 40, 256, 3)
    weights = torch.load(path, map_location="cpu", weights_only=True)["model_state"]
    rnn.load_state_dict({name: weights[f"lstm.{name}"] for name in rnn.state_dict()})
    first, second = (
        np.hstack(list(map(speakers["pieces"], part)), dtype=np.float32) for part in (sounds[:5], sounds[5:])
    )
    assert distance(model(second)[0], torch_results(rnn, second)[0]) < 1e-5
    check_int8_and_files("resemblyzer", model, [first], [{"x": second}], tmp_path)


@pytest.mark.parametrize("side", ["enc", "dec"])
def test_g2p_en(side, tmp_path):
    arrays, dictionary = pronounce["load_checkpoint"](), pronounce["load_dictionary"]()
    rnns = {part: module("GRU", 256, 256) for part in ("enc", "dec")}
    renamed = {part: {key: arrays[f"{part}_{key[0]}_{key[-5:-3]}"] for key in rnns[part].state_dict()} for part in rnns}
    for part, rnn in rnns.items():
        rnn.load_state_dict({name: torch.tensor(array) for name, array in renamed[part].items()})

    def call_on(words):
        tokens, lengths = pronounce["tokenize"](words)
        call = {"x": arrays["enc_emb"][tokens], "lengths": lengths}
        if side == "enc":
            return call
        spoken = [[pronounce["START"], *map(pronounce["PHONEMES"].index, dictionary[word])] for word in words]
        lengths = np.array(list(map(len, spoken)))
        tokens = np.transpose([np.resize(row, lengths.max()) for row in spoken])
        return {
            "x": arrays["dec_emb"][tokens],
            "lengths": lengths,
            "state": torch_results(rnns["enc"], **call)[1].numpy(),
        }

    words, model = pronounce["sample_words"](dictionary, 150), rnnl.from_torch(renamed[side])
    call = call_on(words[50:])
    assert distance(model(**call), torch_results(rnns[side], **call)) < 1e-5
    check_int8_and_files(f"g2p-en {side}", model, [call_on(words[:50])["x"]], [call], tmp_path)
