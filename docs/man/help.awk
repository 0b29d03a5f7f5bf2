# Turns a program's --help into roff.
NR == 1 { print ".SH SYNOPSIS\n.nf"; synopsis = 1; sub(/^Usage:/, "") }
synopsis && /^$/ { print ".fi\n.SH USAGE"; synopsis = 0; fresh = 1; next }
synopsis { print escape(trim($0)); next }
/^$/ { fresh = 1; listing = 0; next }
/^[A-Z].*:$/ && length < 70 { sub(/:$/, ""); print ".SS " escape($0); fresh = 1; next }

# An entry. Its text follows the last wide gap, or is on the next line.
/^  [^ ]/ || /^ +--/ {
    term = trim($0)
    text = ""
    if (match(term, /^.*  /)) {
        text = substr(term, RLENGTH + 1)
        term = substr(term, 1, RLENGTH)
        gsub(/ +/, " ", term)
    }
    print ".TP\n\\fB" escape(term) "\\fR"
    if (text != "")
        print escape(text)
    listing = 1
    fresh = 0
    next
}
fresh || (listing && /^[^ ]/) { print ".PP"; fresh = listing = 0 }
{ print escape(trim($0)) }
