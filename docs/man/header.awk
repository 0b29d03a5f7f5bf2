# Turns the public header into roff: a comment at the margin is prose, and the rest is shown as it is.
function leave_code() {
    if (code)
        print ".EE"
    code = 0
}

/^#(if|endif|include|define RDMAKV_H|define RKV_API)/ || /^extern "C"/ || /^}$/ { next }
/^$/ { leave_code(); next }
/^\/\* ---- / { leave_code(); gsub(/^\/\* ---- | ---- \*\/$/, ""); print ".SS " escape($0); next }
/^\/\*/ { leave_code(); print ".PP"; comment = 1 }
comment {
    comment = !sub(/ *\*\/$/, "")
    sub(/^(\/| )\* ?/, "")
    if (/^$/) {
        if (comment)
            print ".PP"
    } else if (/^[A-Z ]+$/)
        print ".SS " $0
    else if (/^ /)
        print ".EX\n" escape($0) "\n.EE"
    else
        print escape($0)
    next
}
!code { print ".PP\n.EX"; code = 1 }
{
    if (sub(/^RKV_API /, ""))
        function_line = 1
    else if (function_line && /^        /)
        $0 = substr($0, 9)
    else
        function_line = 0
    print "\\fB" escape($0) "\\fR"
}
END { leave_code() }
