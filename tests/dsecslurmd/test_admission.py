from dsec.dsecslurmd.admission import Admission, Demand, count_gres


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


def test_a_request_for_a_name_takes_any_type_and_one_for_a_type_only_that():
    admission = Admission(Demand(9, 9, gres=count_gres({"gpu:big": 1, "gpu:small": 2})))
    for name, gres in {"a": {"gpu:big": 1}, "b": {"gpu": 2}, "c": {"gpu:small": 1}}.items():
        admission.enqueue(name, Demand(1, 1, gres=count_gres(gres)), deadline=1)
    assert list(iter(admission.admit_next, None)) == ["a", "b"]
    admission.pause("b", preempted=False)
    assert admission.admit_next() is None
    admission.release("b")
    admission.enqueue("d", Demand(1, 1, gres=count_gres({"gpu:big": 1})), deadline=1)
    assert list(iter(admission.admit_next, None)) == ["c"]


def test_one_that_wakes_waits_for_its_cpus_and_nothing_starts_before_it():
    admission = Admission(Demand(2000, 100))
    admission.hold("a", Demand(2000, 60))
    admission.pause("a", preempted=False)
    admission.enqueue("b", Demand(1000, 10), deadline=1)
    assert (admission.admit_next(), admission.held_memory_bytes) == ("b", 70)
    assert not admission.wake("a")
    admission.enqueue("c", Demand(1000, 10), deadline=1)
    assert (admission.wake_next(), admission.admit_next()) == (None, None)
    admission.release("b")
    assert (admission.wake_next(), admission.wake("a"), admission.admit_next()) == ("a", True, None)


def test_only_preemption_frees_overcommitted_memory_and_waking_may_pass_the_ratio():
    admission, demand = Admission(Demand(1000, 100, 1000, 100)), Demand(0, 0, 1000, 100)
    admission.hold("a", demand)
    admission.enqueue("b", demand, deadline=1)
    admission.pause("a", preempted=False)
    assert admission.admit_next_shared() is None
    admission.pause("a", preempted=True)
    assert (admission.admit_next_shared(), admission.wake("a")) == ("b", True)
    admission.enqueue("batch", Demand(1000, 100), deadline=1)
    assert (admission.admit_next(), admission.shared_count) == ("batch", 2)
