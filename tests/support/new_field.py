"""Use the field `eta` in every way. `test_new_field.py` runs this on a copy of the package that has that field."""

import base64
import json
import sys
from pathlib import Path

import diffloom
from diffloom.media.encoding import read_record
from support.commands import refusal, succeed
from support.servers import serving


def main(model, other_model, output):
    def generated(*words):
        return succeed("generate", *words, "-o", output)["images"][0]["path"]

    settings = "a red fox", "--seed=1", "--steps=3", "--size=32"
    images = {"flag": generated(model, *settings, "--dtype=fp32", "--eta=0.7")}
    images["like"] = generated("--like", images["flag"])
    result = diffloom.generate(model, "a red fox", output=output, seed=1, steps=3, size=32, dtype="fp32", eta=0.7)
    images["keyword"] = str(result.pictures[0].path)
    with serving(model) as server:
        answer = server.post(prompt="a red fox", seed=1, num_inference_steps=3, size="32x32", eta=0.7)
        assert answer.status_code == 200, answer.text
        images["http"] = str(Path(output, "http.png"))
        Path(images["http"]).write_bytes(base64.b64decode(answer.json()["data"][0]["b64_json"]))
        images["remote"] = generated(server.url, *settings, "--eta=0.7")
    return {
        "images": images,
        "records": {way: read_record(path)["eta"] for way, path in images.items()},
        "out of range": refusal("generate", model, "a fox", "--eta=2", "-o", output),
        "other family": refusal("generate", other_model, "a fox", "--eta=0.7", "-o", output),
    }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
