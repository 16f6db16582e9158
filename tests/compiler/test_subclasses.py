import pytest
from pytest import approx

from fixtures.result_helpers import get_distribution, get_error_message, get_probabilities, get_probability

DEVICES = """
classes:
  Device:
    table: device
    attributes:
      worn: {p: 0.3, private: true}
      ok: {p: CASE WHEN worn THEN 0.1 ELSE 0.9 END}
  Laser:
    extends: Device
    where: kind = 'laser'
    attributes: {full: {p: 0.6}, ok: {value: full AND NOT worn}}
  Inkjet:
    extends: Device
    table: inkjet
    attributes: {full: %s}
  Job: {table: job, attributes: {done: {value: "%s"}}}
"""
TABLES = """
CREATE TABLE device (id INT PRIMARY KEY, kind TEXT, "full" BOOLEAN);
CREATE TABLE inkjet (id INT PRIMARY KEY REFERENCES device (id), level DOUBLE);
CREATE TABLE job (id INT PRIMARY KEY, device_id INT REFERENCES device (id));
INSERT INTO device VALUES (1, 'laser', %s), (2, 'ink', %s), (3, NULL, NULL);
INSERT INTO inkjet VALUES (2, 0.25);
INSERT INTO job VALUES (1, 1), (2, 2);
"""


@pytest.fixture
def open_devices(open_model):
    def open_variant(full="{p: level}", done="device.ok", seen="NULL", sql=""):
        return open_model(DEVICES % (full, done), TABLES % (seen, seen) + sql)

    return open_variant


def test_reference_uses_subclass_override_of_target(open_devices):
    assert get_probabilities(open_devices().query("Job.done")) == approx({"Job[1].done": 0.42, "Job[2].done": 0.66})


def test_subclass_attribute_is_null_for_other_rows(open_devices):
    assert list(get_probabilities(open_devices().query("Device.full"), "NULL").values()) == approx([0, 0, 1])


def test_do_on_base_class_applies_to_all_subclasses(open_devices):
    assert list(get_probabilities(open_devices().query("Device.full", do="Device.full = true")).values()) == approx(
        [1, 1, 0]
    )


def test_forget_on_base_class_applies_to_all_subclasses(open_devices):
    result = open_devices(seen="true").query("Device.full", forget="Device.full")
    assert list(get_probabilities(result).values()) == approx([0.6, 0.25, 0])


def test_sibling_classes_share_attribute_name_with_different_states(open_devices):
    loaded_model = open_devices(full="{states: [low, high], p: {low: level, high: 1 - level}}")
    assert get_distribution(loaded_model.query("Device[2].full")) == approx({"low": 0.25, "high": 0.75})


def test_row_in_two_sibling_classes_with_same_attribute_raises(open_devices):
    message = get_error_message(open_devices(sql="INSERT INTO inkjet VALUES (1, 0.5)").check)
    assert all(part in message for part in ("row 1", "Inkjet", "Laser", "full"))


@pytest.mark.parametrize("done", ["device.worn", "Device[1].worn", "count_if(Device.worn) > 0"])
def test_private_attribute_is_inaccessible_to_other_classes(open_devices, done):
    assert "model.yaml:15, Job.done: worn is private to Device" in get_error_message(open_devices(done=done).check)


def test_private_attribute_is_accessible_to_queries(open_devices):
    assert get_probability(open_devices().query("Job[1].device.worn")) == approx(0.3)
