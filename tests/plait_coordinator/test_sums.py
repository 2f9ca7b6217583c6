"""The job field `sums`, at sites that are open."""


def test_open_sites_use_plain_sums_and_the_job_says_so(cluster, study):
    job = cluster.client.submit(study)
    assert (job.wait().sums, job.manifest()["sums"]) == ("plain", "plain")
    assert job.status().spec["sums"] == "auto"


def test_secure_sums_that_cannot_be_had_fail_the_job(cluster, study):
    job = cluster.client.submit(study | {"sums": "secure"}).wait()
    assert "`sums` is `secure`, but the job has fewer than 3 sites" in job.error.message
