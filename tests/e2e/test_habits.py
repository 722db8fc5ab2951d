"""What people type out of habit from Slurm, Docker and cp, and what they are told."""


def test_squeues_and_scancels_usual_flags_work(cluster):
    job = cluster.submit("-H -J habit --wrap true")
    layout = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
    line = cluster.output(f"dq --me -l -h -j {job} -o '{layout}'")
    assert line.split()[:3] == [str(job), "main", "habit"]
    cluster.run("dcancel --me -n habit")
    assert cluster.states(job) == ["CANCELLED"]


def test_sacct_fields_become_columns(cluster):
    job = cluster.finish("--wrap 'exit 4'")["id"]
    line = cluster.output(f"dacct -X -n -j {job} --format JobID%20,State,ExitCode")
    assert line.split() == [job, "FAILED", "4"]
    assert "--columns" in cluster.refused("dacct --format JobID,AveRSS")


def test_several_files_go_into_a_folder_of_a_sandbox(cluster):
    job = cluster.submit("--image host --wrap 'sleep 600'")
    cluster.wait_for_state(job, "RUNNING")
    cluster.run(f"echo 1 >a; mkdir b; echo 2 >b/c; dcp -r a b {job}:/new/")
    assert cluster.output(f"dexec -it {job} -- cat /new/a /new/b/c").split() == ["1", "2"]
    assert "must be a folder" in cluster.refused(f"dcp a b {job}:/new/a")
    assert "running tasks go on" in cluster.run(f"dctl hold {job}").stderr
    assert "no NODE_FAIL task" in cluster.run(f"dctl retry {job} --state NODE_FAIL").stderr
    cluster.run(f"dcancel {job}")


def test_dcp_says_which_globs_matched_nothing_and_where(cluster):
    job = cluster.finish("--image host -D /tmp --collect '*.xml' --wrap true")["id"]
    assert "'*.xml' matched no such file under /tmp" in cluster.refused(f"dcp {job}: out")


def test_dcp_fails_while_tasks_are_unfinished_and_still_fetches_the_rest(cluster):
    job = cluster.submit("-H -a 0-1 --image host --collect a --wrap 'echo 1 >a'")
    cluster.run(f"dctl release {job}_0")
    cluster.wait_for_state(f"{job}_0", "COMPLETED")
    done = cluster.run(f"dcp {job}: out", check=False)
    assert (done.returncode, (cluster.folder / "out/0/a").read_text()) == (1, "1\n")
    cluster.run(f"dcancel {job}")


def test_a_stray_argument_of_dacct_is_told_its_place(new_terminal):
    terminal = new_terminal()
    assert "name a job with -j 12_3" in terminal.refused("dacct 12_3")
    assert "with commas" in terminal.refused("dacct --columns id state")


def test_a_command_line_quoted_as_for_ssh_is_told_to_use_a_shell(cluster):
    job = cluster.submit("--image host --wrap 'sleep 600'")
    cluster.wait_for_state(job, "RUNNING")
    advice = cluster.refused(f"dexec {job} 'echo 1 | wc -l'").rpartition("run: ")[2]
    assert cluster.output(advice) == "1\n"
    assert "sh -c" not in cluster.refused(f"dexec {job} no-such-program")
    cluster.run(f"dcancel {job}")
