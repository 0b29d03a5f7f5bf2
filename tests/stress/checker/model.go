package main

import (
	"fmt"
	"time"

	"github.com/anishathalye/porcupine"
)

type rules struct {
	evicts bool          // any key may vanish at any time
	slack  time.Duration // how far the server's clock may stray from the history's
	lag    time.Duration // how late a client may learn that clock, besides when it connected
}

// The state of one key. The zero value is an absent key.
type state struct {
	present bool
	value   int64
	version uint64 // 0 until someone sees it, after a write with an unknown outcome
	// A key with a TTL expires at some time between these two. Both are 0 for one without.
	earliest, latest int64
}

// expiring gives a key the TTL of the write e.
func (r rules) expiring(s state, e event) state {
	s.earliest, s.latest = 0, 0
	if e.TTL != 0 {
		ttl := e.TTL * int64(time.Millisecond)
		s.earliest, s.latest = e.Call+ttl-int64(r.slack), never
		if e.Return != never {
			s.latest = e.Return + ttl + int64(r.slack)
		}
	}
	return s
}

// seen checks the version that an operation saw, and learns it if it was unknown.
func seen(s state, version uint64) (state, bool) {
	if s.present && s.version == 0 {
		s.version = version
	}
	return s, s.version == version && s.present == (version != 0)
}

func (r rules) read(s state, e event) []state {
	if e.Status == "miss" && !s.present {
		return []state{s}
	}
	s, fits := seen(s, e.GotVersion)
	if e.Status != "ok" || !s.present || !fits || s.value != e.Got || (s.latest == 0) != (e.GotTTL == 0) {
		return nil
	}
	left := e.GotTTL * int64(time.Millisecond)
	if left != 0 && (e.Return+left+e.Connect+int64(r.lag+r.slack) < s.earliest || e.Call+left-int64(r.slack) > s.latest) {
		return nil
	}
	return []state{s}
}

// applies tells whether a write would change the key.
func applies(s state, e event) bool {
	switch e.If {
	case "absent":
		return !s.present
	case "version":
		return s.present && s.version == e.Version
	}
	return s.present || (e.If != "present" && e.Op != "delete" && e.Op != "expire")
}

func (r rules) written(s state, e event) state {
	switch e.Op {
	case "put":
		s = r.expiring(state{value: e.Value}, e)
	case "add":
		if !s.present {
			s = r.expiring(s, e)
		}
		s.value += e.Value
	case "expire":
		s = r.expiring(s, e)
	case "delete", "flush":
		return state{}
	default:
		panic("an unknown op: " + e.Op)
	}
	s.present, s.version = true, e.GotVersion
	return s
}

func (r rules) write(s state, e event) []state {
	switch {
	case e.Status == "unknown" && applies(s, e):
		return []state{s, r.written(s, e)}
	case e.Status == "unknown":
		return []state{s}
	case e.Status == "ok" && applies(s, e):
		if next := r.written(s, e); e.Op != "add" || next.value == e.Got {
			return []state{next}
		}
	case e.Status == "miss" && !s.present && !applies(s, e):
		return []state{s}
	case e.Status == "unmet" && !applies(s, e):
		if s, fits := seen(s, e.GotVersion); fits {
			return []state{s}
		}
	}
	return nil
}

func (r rules) step(before, input, _ interface{}) []interface{} {
	s, e := before.(state), input.(event)
	// Expiry and eviction are steps that nobody logs, so they may come just before any other.
	var starts []state
	if s.latest == 0 || e.Call <= s.latest {
		starts = append(starts, s)
	}
	if s.present && (r.evicts || (s.latest != 0 && e.Return >= s.earliest)) {
		starts = append(starts, state{})
	}
	apply := r.write
	if e.Op == "get" {
		apply = r.read
	}
	var after []interface{}
	for _, start := range starts {
		for _, next := range apply(start, e) {
			after = append(after, next)
		}
	}
	return after
}

func (r rules) model() porcupine.Model {
	model := porcupine.NondeterministicModel{
		Init:              func() []interface{} { return []interface{}{state{}} },
		Step:              r.step,
		Equal:             func(a, b interface{}) bool { return a == b },
		DescribeOperation: func(input, _ interface{}) string { return fmt.Sprintf("%+v", input) },
	}
	return model.ToModel()
}
