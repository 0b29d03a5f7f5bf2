/* One list of figures, printed as JSON or for people. */
#include <inttypes.h>

#include "client/tools/kvbench/bench.h"
#include "common/base/streams.h"
#include "common/base/util.h"

/* Every name and text here is a fixed word, so the JSON needs no escapes. */
struct report {
    bool as_json;
    size_t fields;
};

static void begin_field(struct report *report, const char *name)
{
    if (report->as_json)
        (void)printf("%s\"%s\": ", report->fields++ ? ", " : "{", name);
    else
        (void)printf("%s%-20s ", report->fields++ ? "\n" : "", name);
}

static void print_word(struct report *report, const char *name, const char *word)
{
    const char *quote = report->as_json ? "\"" : "";
    begin_field(report, name);
    (void)printf("%s%s%s", quote, word, quote);
}

static void print_count(struct report *report, const char *name, uint64_t count)
{
    begin_field(report, name);
    (void)printf("%" PRIu64, count);
}

static void print_figure(struct report *report, const char *name, double figure)
{
    begin_field(report, name);
    if (report->as_json)
        (void)printf("%.9g", figure);
    else
        (void)printf("%.*f", figure >= 1000 ? 0 : 3, figure);
}

static double ratio(uint64_t part, uint64_t whole)
{
    return whole ? (double)part / (double)whole : 0;
}

static void print_histogram(struct report *report, const struct rkv_histogram *histogram)
{
    begin_field(report, "histogram");
    (void)fputs(report->as_json ? "[" : "up to (us), count, share so far", stdout);
    uint64_t seen = 0;
    for (size_t i = 0; i < RKV_HISTOGRAM_BUCKETS; i++) {
        uint64_t count = histogram->buckets[i];
        double top_us = (double)rkv_histogram_top_ns(i) / 1e3;
        if (count && report->as_json)
            (void)printf("%s[%.3f, %" PRIu64 "]", seen ? ", " : "", top_us, count);
        else if (count)
            (void)printf("\n%20.3f %12" PRIu64 " %9.6f", top_us, count,
                         ratio(seen + count, histogram->count));
        seen += count;
    }
    if (report->as_json)
        (void)putchar(']');
}

static void print_plan(struct report *report, const struct rkv_bench_plan *plan,
                       const struct rkv_outcome *outcome)
{
    const char *transport = outcome->tally.library.transport;
    print_word(report, "workload", plan->trace_path ? "trace" : plan->workload->name);
    print_word(report, "transport", transport ? transport : "none");
    print_count(report, "keys", plan->trace_path ? outcome->trace_blocks : plan->popularity.keys);
    print_count(report, "value_size", plan->value_bytes);
    if (plan->trace_path)
        return;
    print_word(report, "distribution", plan->popularity.zipf ? "zipf" : "uniform");
    print_count(report, "clients", plan->clients);
    print_count(report, "batch", plan->batch);
    print_count(report, "in_flight", plan->in_flight);
    if (plan->rate)
        print_count(report, "rate", plan->rate);
    print_figure(report, "load_seconds", outcome->load_seconds);
}

static void print_speed(struct report *report, const struct rkv_tally *tally)
{
    static const struct {
        const char *name;
        double fraction;
    } percentiles[] = {{"p50_us", 0.5},    {"p90_us", 0.9},      {"p99_us", 0.99},
                       {"p999_us", 0.999}, {"p9999_us", 0.9999}, {"max_us", 1}};
    uint64_t took_ns = tally->end_ns - tally->start_ns;
    print_count(report, "ops", tally->ops);
    print_figure(report, "seconds", (double)took_ns / 1e9);
    print_figure(report, "ops_per_s", ratio(tally->ops, took_ns) * 1e9);
    print_figure(report, "bytes_per_s", ratio(tally->bytes, took_ns) * 1e9);
    print_figure(report, "mean_us", ratio(tally->latency.sum_ns, tally->latency.count) / 1e3);
    for (size_t i = 0; i < RKV_COUNT(percentiles); i++)
        print_figure(report, percentiles[i].name,
                     rkv_histogram_us(&tally->latency, percentiles[i].fraction));
}

static void print_costs(struct report *report, const struct rkv_tally *tally)
{
    const struct rkv_client_stats *library = &tally->library;
    print_figure(report, "round_trips_per_op", ratio(library->round_trips, tally->ops));
    print_figure(report, "rdma_reads_per_op", ratio(library->rdma_reads, tally->ops));
    print_figure(report, "doorbells_per_op", ratio(library->doorbells, tally->ops));
    print_figure(report, "one_sided_ratio", ratio(library->one_sided, library->reads));
    print_figure(report, "warm_ratio", ratio(library->warm, library->reads));
    print_count(report, "direct_bytes", library->direct_bytes);
    print_count(report, "direct_sent_bytes", library->direct_sent_bytes);
    print_count(report, "retries", library->retries);
    print_count(report, "reconnects", library->reconnects);
}

enum rkv_status rkv_bench_report(const struct rkv_bench_plan *plan,
                                 const struct rkv_outcome *outcome, bool as_json,
                                 bool with_histogram, struct rkv_error *error)
{
    struct report report = {as_json, 0};
    const struct rkv_tally *tally = &outcome->tally;
    print_plan(&report, plan, outcome);
    print_speed(&report, tally);
    print_costs(&report, tally);
    print_count(&report, "reads", tally->reads);
    print_count(&report, "writes", tally->writes);
    print_count(&report, "conflicts", tally->conflicts);
    print_figure(&report, "hit_ratio", ratio(tally->hits, tally->reads));
    if (plan->trace_path) {
        print_count(&report, "lru_blocks", outcome->lru_blocks);
        print_figure(&report, "lru_hit_ratio", ratio(outcome->lru_hits.all, tally->ops));
        print_figure(&report, "leading_hit_ratio", ratio(outcome->trace_hits.leading, tally->ops));
        print_figure(&report, "lru_leading_hit_ratio",
                     ratio(outcome->lru_hits.leading, tally->ops));
    }
    print_count(&report, "mismatches", tally->mismatches);
    print_count(&report, "errors", tally->errors);
    if (with_histogram)
        print_histogram(&report, &tally->latency);
    (void)puts(as_json ? "}" : "");
    return rkv_stdout_close(error);
}
