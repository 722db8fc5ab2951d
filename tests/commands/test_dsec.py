from click.testing import CliRunner

from dsec.api import Finding
from dsec.cluster import doctor
from dsec.commands.dsec import main


def test_doctor_prints_a_fix_once_however_many_findings_share_it(monkeypatch):
    findings = [
        Finding(topic=topic, verdict="limited", detail="no cgroup", fix="delegate one")
        for topic in ("memory", "cpus", "processes")
    ]
    monkeypatch.setattr(doctor, "examine", lambda _home: findings)
    printed = CliRunner().invoke(main, ["doctor"]).output
    assert (printed.count("delegate one"), printed.count("as for memory")) == (1, 2)
