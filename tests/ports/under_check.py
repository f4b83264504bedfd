"""`check --against` on ResNet-50, whose two sides share no name, on compiled models, and on
the mistakes that the default tests leave out.

scripts/test_ports.sh runs this.
"""

from port_checks import FURTHER, MISTAKES, PAIR, arguments, checked


def test_only_the_running_variance_differs(tmp_path):
    common = ("examples/ports/{}_resnet.py", "", "", "--same-start", "--steps", 4)
    checks = {"stock": arguments(*common), "ignored": arguments(*common, "--ignore", "running_var")}
    imported = "torch._dynamo,paddle,transformers.models.resnet.modeling_resnet"
    stock, ignored = checked(tmp_path, checks, imported).values()
    print(ignored.explanation)
    assert stock.status == "fail" and "The frameworks differ here: BatchNorm" in stock.message
    assert ignored.status == "pass" and "modules' outputs (159)" in ignored.message


def test_a_compiled_model_is_compared_without_its_calls(tmp_path):
    def against(port):
        sides = ("tests/trainers/port_forms.py", "torch compiled", f"paddle {port}")
        return arguments(*sides, "--same-start", "--steps", 3)

    right, wrong = checked(tmp_path, {p: against(p) for p in ("compiled", "sigmoid")}).values()
    assert right.status == "pass" and "The port is compiled" in right.explanation
    assert wrong.status == "fail" and "step 1, in the loss" in wrong.message


def test_the_further_mistakes_are_caught_at_their_places(tmp_path):
    options = ("--same-start", "--steps", 2)
    checks = {each: arguments(PAIR, "torch", f"paddle {each}", *options) for each in FURTHER}
    for mistake, result in checked(tmp_path, checks).items():
        assert result.status == "fail", result.explanation
        assert all(text in result.message for text in MISTAKES[mistake]), result.message
