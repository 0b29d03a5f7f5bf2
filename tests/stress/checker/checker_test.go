package main

import (
	"testing"
	"time"
)

// during places an event between two times, in milliseconds.
func during(call, end int64, e event) event {
	e.Key, e.Call, e.Return = "k", call*int64(time.Millisecond), end*int64(time.Millisecond)
	return e
}

// inTurn lays events out one after the other, 10 ms apart.
func inTurn(events ...event) []event {
	for i := range events {
		events[i] = during(int64(10*i), int64(10*i+1), events[i])
	}
	return events
}

// In these histories the value n has the version n.
func put(n int64) event {
	return event{Op: "put", Value: n, Status: "ok", GotVersion: uint64(n)}
}

func hit(n int64) event {
	return event{Op: "get", Status: "ok", Got: n, GotVersion: uint64(n)}
}

func swap(from, to int64) event {
	e := put(to)
	e.If, e.Version = "version", uint64(from)
	return e
}

func add(sum int64, version uint64) event {
	return event{Op: "add", Value: 1, Status: "ok", Got: sum, GotVersion: version}
}

func lasting(ms int64, e event) event {
	e.TTL, e.GotTTL = ms, ms
	return e
}

func slowToConnect(ms int64, e event) event {
	e.Connect = ms * 1e6
	return e
}

var (
	miss    = event{Op: "get", Status: "miss"}
	deleted = event{Op: "delete", Status: "ok"}
	flushed = event{Op: "flush", Status: "ok"}
	restart = event{Op: "restart"}
	unsure  = event{Op: "put", Value: 2, Status: "unknown"}
	refused = event{Op: "put", Value: 2, Status: "refused"}
	unmet   = event{Op: "put", Value: 9, If: "version", Version: 1, Status: "unmet", GotVersion: 2}
)

func TestAcceptsWhatMayHappen(t *testing.T) {
	for name, history := range map[string][]event{
		"plain use":               inTurn(miss, put(1), hit(1), swap(1, 2), unmet, deleted, miss),
		"counting":                inTurn(add(1, 1), add(2, 2), flushed, add(1, 3)),
		"reads during a write":    {during(0, 1, put(1)), during(2, 9, put(2)), during(3, 4, hit(1)), during(5, 6, hit(2))},
		"an unknown write, late":  inTurn(put(1), unsure, hit(1), hit(2), swap(2, 3)),
		"an unknown write, never": inTurn(put(1), unsure, restart, hit(1)),
		"an unknown write, kept":  inTurn(put(1), unsure, restart, hit(2)),
		"a TTL that is in doubt":  inTurn(lasting(500, put(1)), slowToConnect(100, lasting(400, hit(1)))),
		"expiry":                  inTurn(lasting(15, put(1)), lasting(5, hit(1)), miss),
	} {
		if err := check(history, rules{}); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestRejectsWhatMayNot(t *testing.T) {
	for name, history := range map[string][]event{
		"nothing served":            inTurn(refused),
		"a stale read":              inTurn(put(1), put(2), hit(1)),
		"a false miss":              inTurn(put(1), miss),
		"a value never written":     inTurn(put(1), event{Op: "get", Status: "ok", Got: 7, GotVersion: 1}),
		"a wrong version":           inTurn(put(1), event{Op: "get", Status: "ok", Got: 1, GotVersion: 7}),
		"torn bytes":                inTurn(put(1), event{Op: "get", Status: "corrupt"}),
		"new, then old":             {during(0, 1, put(1)), during(2, 9, put(2)), during(3, 4, hit(2)), during(5, 6, hit(1))},
		"two swaps of one version":  inTurn(put(1), swap(1, 2), swap(1, 3)),
		"a swap wrongly unmet":      inTurn(put(1), unmet),
		"a lost increment":          inTurn(add(1, 1), add(1, 2)),
		"a version issued twice":    inTurn(put(1), deleted, put(1)),
		"a refused write applied":   inTurn(put(1), refused, hit(2)),
		"a flush that missed a key": inTurn(put(1), flushed, hit(1)),
		"a lost write":              inTurn(put(1), put(2), restart, hit(1)),
		"a deleted key returns":     inTurn(put(1), deleted, restart, hit(1)),
		"a seen value vanishes":     inTurn(put(1), unsure, hit(2), restart, hit(1)),
		"a write after its restart": inTurn(put(1), unsure, restart, hit(1), hit(2)),
		"early expiry":              inTurn(lasting(500, put(1)), miss),
		"late expiry":               inTurn(lasting(5, put(1)), lasting(1, hit(1))),
		"a TTL beyond the doubt":    inTurn(lasting(500, put(1)), slowToConnect(50, lasting(400, hit(1)))),
		"an overstated TTL":         inTurn(lasting(500, put(1)), slowToConnect(100, lasting(550, hit(1)))),
		"a lost TTL":                inTurn(lasting(500, put(1)), hit(1)),
		"another TTL":               inTurn(lasting(500, put(1)), lasting(100, hit(1))),
	} {
		if check(history, rules{}) == nil {
			t.Errorf("%s was accepted", name)
		}
	}
}

func TestAnEvictedKeyMayVanishButNotReturn(t *testing.T) {
	if err := check(inTurn(put(1), hit(1), miss), rules{evicts: true}); err != nil {
		t.Error(err)
	}
	if check(inTurn(put(1), miss, hit(1)), rules{evicts: true}) == nil {
		t.Error("a key came back")
	}
}

func TestLagLetsAReadUnderstateATTLAndNothingElse(t *testing.T) {
	lagging := rules{lag: 100 * time.Millisecond}
	if err := check(inTurn(lasting(500, put(1)), lasting(400, hit(1))), lagging); err != nil {
		t.Error(err)
	}
	for name, history := range map[string][]event{
		"a TTL beyond the lag": inTurn(lasting(500, put(1)), lasting(300, hit(1))),
		"an overstated TTL":    inTurn(lasting(500, put(1)), lasting(550, hit(1))),
		"early expiry":         inTurn(lasting(50, put(1)), miss),
	} {
		if check(history, lagging) == nil {
			t.Errorf("%s was accepted", name)
		}
	}
}
