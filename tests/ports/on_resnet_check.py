"""`check --against` on Transformers' ResNet and paddle.vision's, which share no name.

scripts/test_ports.sh runs this.
"""

from port_checks import arguments, checked


def test_only_the_running_variance_differs(tmp_path):
    common = ("examples/ports/{}_resnet.py", "", "", "--same-start", "--steps", 4)
    checks = {"stock": arguments(*common), "ignored": arguments(*common, "--ignore", "running_var")}
    imported = "torch._dynamo,paddle,transformers.models.resnet.modeling_resnet"
    stock, ignored = checked(tmp_path, checks, imported).values()
    print(ignored.explanation)
    assert stock.status == "fail" and "The frameworks differ here: BatchNorm" in stock.message
    assert ignored.status == "pass" and "modules' outputs (159)" in ignored.message
