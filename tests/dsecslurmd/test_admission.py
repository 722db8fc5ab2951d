from dsec.dsecslurmd.admission import Admission, Demand


def test_attempts_start_in_order_as_room_frees():
    admission = Admission(Demand(2000, 100))
    for name, demand in {"a": Demand(1000, 60), "big": Demand(1000, 60), "c": Demand(1, 1)}.items():
        admission.enqueue(name, demand, deadline=1)
    assert list(iter(admission.admit_next, None)) == ["a"]
    admission.release("a")
    admission.release("a")
    admission.enqueue("d", Demand(1000, 1), deadline=1)
    assert list(iter(admission.admit_next, None)) == ["big", "c"]


def test_recovered_sandboxes_count_even_past_the_capacity():
    admission = Admission(Demand(1000, 100))
    admission.hold("a", Demand(1000, 1))
    admission.hold("b", Demand(1000, 1))
    admission.enqueue("c", Demand(1000, 1), deadline=1)
    admission.release("a")
    assert admission.admit_next() is None
    admission.release("b")
    assert admission.admit_next() == "c"


def test_only_those_past_their_deadline_are_overdue():
    admission = Admission(Demand(0, 0))
    for deadline in (1, 2, 3):
        admission.enqueue(deadline, Demand(1, 1), deadline)
    assert (admission.overdue(2.5), admission.next_deadline) == ([1, 2], 1)
